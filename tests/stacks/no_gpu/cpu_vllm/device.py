"""vLLM's CPU platform, less what needs its build for CPUs."""

import os

import torch
from vllm.platforms import CpuArchEnum
from vllm.platforms.cpu import CpuPlatform
from vllm.v1.attention.backends.registry import AttentionBackendEnum

# With these, vLLM would pick kernels for which there is no stand-in.
torch.cpu._is_amx_tile_supported = torch.cpu._is_avx512_bf16_supported = lambda: False


class Platform(CpuPlatform):
    @classmethod
    def check_and_update_config(cls, config):
        from vllm.config import CompilationMode

        parallel, cache = config.parallel_config, config.cache_config
        config.compilation_config.mode = CompilationMode.NONE
        config.compilation_config.custom_ops = ["none"]
        config.kernel_config.enable_jit_warmup = False
        cache.kv_cache_memory_bytes = cache.kv_cache_memory_bytes or 256 << 20
        if parallel.worker_cls == "auto":
            parallel.worker_cls = "cpu_vllm.worker.Worker"

        # The base class changes these only to bind OpenMP's threads.
        executor, preload = parallel.distributed_executor_backend, os.environ.get("LD_PRELOAD", "")
        super().check_and_update_config(config)
        parallel.distributed_executor_backend = executor
        os.environ.update(LD_PRELOAD=preload, VLLM_WORKER_MULTIPROC_METHOD="fork")

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, **others):
        """Latent attention is built and loaded, but cannot generate. vLLM 0.24 has it only for GPUs."""
        if not attn_selector_config.use_mla or hasattr(AttentionBackendEnum, "CPU_MLA"):
            return super().get_attn_backend_cls(selected_backend, attn_selector_config, **others)
        from vllm.v1.attention.backends.mla.prefill import flash_attn

        flash_attn.flash_attn_varlen_func = NotImplemented
        flash_attn.get_flash_attn_version = lambda **_: None
        return AttentionBackendEnum.TRITON_MLA.get_path()

    @classmethod
    def import_kernels(cls):
        pass

    @classmethod
    def get_cpu_architecture(cls):
        return CpuArchEnum.OTHER  # On x86, vLLM insists on a Triton for CPUs.

    @classmethod
    def uses_standalone_cpu_model_runner(cls):
        return True

    @classmethod
    def is_sleep_mode_available(cls):
        return True

    @classmethod
    def get_device_uuid(cls, device_id=0):
        return f"cpu{device_id}"
