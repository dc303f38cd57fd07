"""A vLLM plug-in with which its wheel for CUDA generates on a CPU.

vLLM's own scheduler, caches, model runner, models, sampler and sleep do the work. PyTorch stands in for the compiled
kernels, and host memory for the GPU's. The KV cache has 256 MiB unless `kv_cache_memory_bytes` is given.
"""

import importlib
import multiprocessing
import os


def platform():
    # vLLM would take an empty list for a GPU that is yet to come, and count on Triton.
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        del os.environ["CUDA_VISIBLE_DEVICES"]
    # A forked process need not import vLLM again. vLLM still spawns where it must, as in a Ray actor.
    os.environ.update(VLLM_WORKER_MULTIPROC_METHOD="fork", VLLM_CPU_OMP_THREADS_BIND="nobind")
    return "cpu_vllm.device.Platform"


def kernels():
    from vllm.model_executor.models import registry
    from vllm.utils import system_utils

    importlib.import_module("cpu_vllm.ops")
    # Both keep CUDA out of a process, at the price of starting another.
    registry._run_in_subprocess = lambda function: function()
    system_utils.cuda_is_in_bad_fork = lambda: False
    if multiprocessing.current_process().name.startswith("EngineCore"):
        importlib.import_module("vllm.v1.worker.gpu_worker")  # Once, for all the workers that it forks.
