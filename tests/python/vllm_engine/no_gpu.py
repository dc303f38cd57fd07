"""Lets vLLM's CUDA build start with no GPU. Import it before the rest of vLLM.

vLLM's own CPU platform, worker and model runner do the work. Only compiled kernels are missing, so nothing generates.
"""

import os

# Everything stays on this host: no hub, no usage reports, no search for an outward address.
os.environ.update(HF_HUB_OFFLINE="1", VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
os.environ.update(VLLM_TARGET_DEVICE="cpu", VLLM_CPU_OMP_THREADS_BIND="nobind")
os.environ.setdefault("VLLM_LOGGING_LEVEL", "CRITICAL")

import torch
from vllm import platforms
from vllm.platforms.cpu import CpuPlatform


class NoKernels(CpuPlatform):
    @classmethod
    def check_and_update_config(cls, vllm_config):
        preload = os.environ.get("LD_PRELOAD", "")
        super().check_and_update_config(vllm_config)
        # A forked worker has these stand-ins, and need not import vLLM again.
        os.environ.update(VLLM_WORKER_MULTIPROC_METHOD="fork", LD_PRELOAD=preload)

    @classmethod
    def import_kernels(cls):
        pass

    @classmethod
    def get_cpu_architecture(cls):
        # On x86, vLLM insists on a Triton for CPUs.
        return platforms.CpuArchEnum.OTHER


platforms.current_platform = NoKernels()
torch.ops._C.init_cpu_memory_env = lambda nodes: None

from vllm import _cpu_ops, _custom_ops  # noqa: E402
from vllm.model_executor.kernels.linear.scaled_mm import cpu as cpu_fp8  # noqa: E402
from vllm.model_executor.layers.fused_moe.experts import cpu_moe  # noqa: E402
from vllm.model_executor.models import registry  # noqa: E402
from vllm.utils import system_utils  # noqa: E402

# With PyPI's PyTorch this is true once a parent has asked for a GPU. vLLM would then spawn workers, with no stand-ins.
system_utils.cuda_is_in_bad_fork = lambda: False

# vLLM would import each model's class in a fresh process, to keep CUDA out of this one.
registry._run_in_subprocess = lambda function: function()

# vLLM would call this kernel on a CPU that has AVX-512 BF16.
del _cpu_ops.causal_conv1d_weight_pack

# With AMX, vLLM keeps weights where most tests would not see them. One that looks there turns it on, on any CPU.
torch.cpu._is_amx_tile_supported = lambda: False

# Like the kernel that packs experts, this keeps their shape, and spoils them if it runs twice or not at all.
cpu_moe.cpu_prepack_moe_weight = lambda weight, isa: weight.data.roll(1, dims=-1)
cpu_moe.CPUUnquantizedExperts._supports_grouped_gemm = classmethod(lambda cls, config: (True, None))

# The same for FP8 layers, whose kernels need AMX.
torch.ops._C.convert_weight_packed = lambda weight: weight.data.view(torch.uint8).roll(1).view(weight.dtype)
for kernel in (cpu_fp8.CPUFp8BlockScaledMMKernel, cpu_fp8.CPUFp8PerTensorScaledMMLinearKernel):
    kernel.is_supported = classmethod(lambda cls, compute_capability=None: (True, None))
cpu_moe.CPUExpertsFp8._supports_current_device = staticmethod(lambda: True)
_custom_ops.scaled_fp8_quant = lambda weight, scale: ((weight.float() / scale).to(torch.float8_e4m3fn), scale)
