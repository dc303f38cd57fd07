"""What vLLM's workers load when verl starts them."""

from verl.workers.rollout.vllm_rollout.utils import vLLMColocateWorkerExtension

import reshard.vllm

__all__ = ["WorkerExtension"]


class WorkerExtension(reshard.vllm.WorkerExtension, vLLMColocateWorkerExtension):  # type: ignore[misc, unused-ignore]
    """For `worker_extension_cls`, which takes one class: verl's own, and ours."""
