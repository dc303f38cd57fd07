"""Makes the stand-ins importable. A process that never imports Megatron, such as an engine's, keeps its PyTorch."""

import contextlib
import importlib.machinery
import sys
import types

import torch
import wrapt

from cpu_megatron import device, layers


def unusable(*names):
    """Classes that Megatron imports or derives from, for features that the jobs do not use."""

    def refuse(self, *args, **kwargs):
        raise NotImplementedError(f"{type(self).__name__} has no stand-in")

    return {name: type(name, (torch.nn.Module,), dict(__init__=refuse)) for name in names}


def offload_context(*args, **kwargs):
    return contextlib.nullcontext(), None


LAYERS = "Linear", "LayerNormLinear", "GroupedLinear", "RMSNorm", "LayerNorm", "DotProductAttention"
NO_FP8 = types.SimpleNamespace(AUTOCAST_DEPTH=0, is_fp8_enabled=lambda: False, reset=lambda: None)
# For what is not here, such as the fused optimizer, Megatron has code of its own in PyTorch.
TRANSFORMER_ENGINE = {
    "": dict(__version__="2.12.0"),
    ".common": {},
    ".common.recipe": unusable("DelayedScaling", "Format"),
    ".pytorch": {name: getattr(layers, name) for name in LAYERS} | unusable("TransformerLayer"),
    ".pytorch.cpu_offload": dict(get_cpu_offload_context=offload_context),
    ".pytorch.distributed": unusable("CudaRNGStatesTracker", "activation_recompute_forward"),
    ".pytorch.fp8": dict(FP8GlobalStateManager=NO_FP8) | unusable("fp8_autocast", "fp8_model_init"),
    ".pytorch.ops": unusable("Sequential", "FusibleOperation"),
    ".pytorch.quantized_tensor": unusable("QuantizedTensor"),
    ".pytorch.router": unusable(
        "fused_compute_score_for_moe_aux_loss", "fused_moe_aux_loss", "fused_topk_with_score_function"
    ),
    ".pytorch.tensor": unusable("QuantizedTensor"),
    ".pytorch.tensor.mxfp8_tensor": unusable("MXFP8Quantizer", "MXFP8Tensor"),
    "_torch": dict(DType=types.SimpleNamespace(kFloat8E4M3=None)),
}
MAMBA_SSM = {
    "": {},
    ".ops": {},
    ".ops.triton": {},
    ".ops.triton.layernorm_gated": dict(RMSNorm=layers.GatedRMSNorm),
    ".ops.triton.ssd_combined": unusable("mamba_chunk_scan_combined", "mamba_split_conv1d_scan_combined"),
}


def add_module(name, members):
    module = sys.modules[name] = types.ModuleType(name)
    vars(module).update(members, __spec__=importlib.machinery.ModuleSpec(name, None), __path__=[])
    parent, _, child = name.rpartition(".")
    if parent:
        setattr(sys.modules[parent], child, module)


for suffix, members in TRANSFORMER_ENGINE.items():
    add_module(f"transformer_engine{suffix}", members)


@wrapt.when_imported("megatron.core")
def use_the_cpu(module):
    device.install()


@wrapt.when_imported("megatron.core.tensor_parallel.random")
def have_one_generator(module):
    module.CudaRNGStatesTracker.fork = lambda *args: contextlib.nullcontext()


@wrapt.when_imported("megatron.core.models.common.embeddings.rotary_pos_embedding")
def cache_no_angles(module):
    """From 0.21 they are cached for each GPU, by its index."""
    if hasattr(module.RotaryEmbedding, "_get_cached_emb"):
        module.RotaryEmbedding._get_cached_emb = lambda self, length, offset, *_: self._get_emb_and_scale(
            length, offset
        )


@wrapt.when_imported("megatron.core.ssm.causal_conv1d")
def have_mamba(module):
    """Not sooner, or transformers would find it and call its kernels."""
    for suffix, members in MAMBA_SSM.items():
        add_module(f"mamba_ssm{suffix}", members)


@wrapt.when_imported("megatron.core.transformer.moe.moe_utils")
def convert_counts_on_the_host_too(module):
    def move(tensor, as_numpy=False, record_stream=False):
        return tensor.numpy() if as_numpy and torch.is_tensor(tensor) else tensor

    module.maybe_move_tensor_to_cpu = move


@wrapt.when_imported("verl.workers.engine.megatron.transformer_impl")
def tell_loading_from_offloading(module):
    """Both would be a move to "cpu". Offloading then frees the parameters' storage, as it does on a GPU."""
    module.get_device_name = sys.modules["verl.workers.engine.base"].get_device_name = lambda: "cuda"
