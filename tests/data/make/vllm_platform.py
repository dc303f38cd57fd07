"""Lets a CUDA build of vLLM construct and load models with no GPU. Import it before the rest of vLLM."""

import os
from typing import Any

# Everything stays on this host: no hub, no usage reports, no search for an outward address.
os.environ.update(HF_HUB_OFFLINE="1", VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")
os.environ.update(VLLM_USE_V1="1", VLLM_LOGGING_LEVEL="ERROR")

from vllm import platforms
from vllm.platforms.cpu import CpuPlatform


class NoKernels:
    """Stands in for the attention kernels, which hold no weights and reject heads as small as ours."""

    accept_output_buffer = False

    def get_name(self) -> str:
        return "NO_ATTENTION"

    def get_impl_cls(self) -> Any:
        return lambda *args, **kwargs: None


BACKEND = NoKernels()


class LoadOnlyPlatform(CpuPlatform):  # type: ignore[misc, unused-ignore]
    @classmethod
    def get_attn_backend_cls(cls, *args: Any, **kwargs: Any) -> str:
        return f"{__name__}.BACKEND"


platforms.current_platform = LoadOnlyPlatform()
