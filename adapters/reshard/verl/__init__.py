"""The plug-in for verl. Importing it, which verl's configuration does, fills in verl's registries.

verl's order of aborting, waking and resuming is kept, but each replica goes through it alone, and the step that writes
the weights is ours:

    actor_rollout_ref.model.external_lib=reshard.verl
"""

from verl.checkpoint_engine import CheckpointEngineManager, CheckpointEngineRegistry
from verl.workers.engine_workers import ActorRolloutRefWorker
from verl.workers.rollout.base import _ROLLOUT_REGISTRY

from reshard.verl._actor import ActorWorker
from reshard.verl._manager import for_our_backend
from reshard.verl._settings import BACKEND
from reshard.verl._standalone import StandaloneEngine

__all__: list[str] = []

ActorRolloutRefWorker.actor_worker_cls = ActorWorker
CheckpointEngineRegistry.register(BACKEND)(StandaloneEngine)
# Most of verl's trainers do not read `checkpoint_manager_class`, so a subclass would not be used.
CheckpointEngineManager.update_weights = for_our_backend(CheckpointEngineManager.update_weights)
# By name, so that only the engine in use is imported.
_ROLLOUT_REGISTRY["sglang", "async"] = "reshard.verl._sglang.SglangRollout"
_ROLLOUT_REGISTRY["vllm", "async"] = "reshard.verl._vllm.VllmRollout"
