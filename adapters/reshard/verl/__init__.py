"""The plug-in for verl. Importing it, which verl's configuration does, fills in three of verl's registries.

verl keeps its order of aborting, waking and resuming. Only the step that writes the weights is ours:

    actor_rollout_ref.model.external_lib=reshard.verl
"""

from verl.checkpoint_engine import CheckpointEngineRegistry
from verl.workers.engine_workers import ActorRolloutRefWorker
from verl.workers.rollout.base import _ROLLOUT_REGISTRY

from reshard.verl._actor import ActorWorker
from reshard.verl._standalone import StandaloneEngine

__all__: list[str] = []

ActorRolloutRefWorker.actor_worker_cls = ActorWorker
CheckpointEngineRegistry.register("reshard")(StandaloneEngine)
# By name, so that only the engine in use is imported.
_ROLLOUT_REGISTRY["sglang", "async"] = "reshard.verl._sglang.SglangRollout"
_ROLLOUT_REGISTRY["vllm", "async"] = "reshard.verl._vllm.VllmRollout"
