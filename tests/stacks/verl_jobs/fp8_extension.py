"""A user's own worker extension, with which vLLM loads FP8 on a CPU."""

import cpu_vllm.loading_only  # noqa: F401
import reshard.verl.vllm


class WorkerExtension(reshard.verl.vllm.WorkerExtension):
    pass
