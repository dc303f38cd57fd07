"""Lets vLLM load models that it then cannot run: those in FP8, and experts of any size. A test imports it by choice."""

import re

import torch
from vllm import _custom_ops
from vllm.model_executor.kernels import linear
from vllm.model_executor.layers.fused_moe.experts import cpu_moe

# Like the kernel that packs for AMX, this keeps a weight's shape, and spoils it if it runs twice or not at all.
torch.ops._C.convert_weight_packed = lambda weight: weight.data.view(torch.uint8).roll(1).view(weight.dtype)
_custom_ops.scaled_fp8_quant = lambda weight, scale: ((weight.float() / scale).to(torch.float8_e4m3fn), scale)

for name, kernel in vars(linear).items():
    if re.match("CPUFp8(Block|PerTensor)", name):
        kernel.is_supported = classmethod(lambda cls, compute_capability=None: (True, None))
cpu_moe.CPUExpertsFp8._supports_current_device = staticmethod(lambda: True)
cpu_moe.CPUExpertsFp8._supports_routing_method = staticmethod(lambda *_: True)
if hasattr(cpu_moe, "CPUUnquantizedExperts"):
    cpu_moe.CPUUnquantizedExperts._supports_grouped_gemm = classmethod(lambda cls, config: (True, None))
