"""Lets verl's Megatron engine build its model through mbridge with no GPU and no TransformerEngine."""

from contextlib import nullcontext
from functools import partial
from unittest import mock

from verl_host import Absent

# isort: split
import torch
from mbridge.core import register_model
from mbridge.models.qwen2 import Qwen2Bridge
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.tensor_parallel import ColumnParallelLinear
from megatron.core.tensor_parallel.random import CudaRNGStatesTracker
from megatron.core.transformer.identity_op import IdentityOp


class NormAndLinear(ColumnParallelLinear):
    """Holds the parameters of TransformerEngine's fused layer, under its names."""

    def __init__(self, input_size, *args, config, **kwargs):
        super().__init__(input_size, *args, config=config, **kwargs)
        self.layer_norm_weight = torch.nn.Parameter(torch.ones(input_size, dtype=config.params_dtype))


def block_with_fused_norms(config, use_transformer_engine, **kwargs):
    block = get_gpt_decoder_block_spec(config, use_transformer_engine=False, normalization="RMSNorm", **kwargs)
    for layer in (spec.submodules for spec in block.layer_specs):
        layer.input_layernorm = layer.pre_mlp_layernorm = IdentityOp
        layer.sharded_state_dict_keys_map = {}
        layer.self_attention.submodules.linear_qkv = NormAndLinear
        # Python 3.11 gets Megatron-Core 0.16, where this is still a ModuleSpec.
        mlp = layer.mlp.keywords["submodules"] if isinstance(layer.mlp, partial) else layer.mlp.submodules
        mlp.linear_fc1 = NormAndLinear
    return block


def on_host(make, *args, device=None, pin_memory=False, **kwargs):
    return make(*args, device="cpu" if device == "cuda" else device, **kwargs)


def type_on_device(tensor, *args, type_of=torch.Tensor.type):
    """The distributed optimizer goes by the names of CUDA's types."""
    return type_of(tensor, *args) if args else type_of(tensor).replace("torch.", "torch.cuda.")


def start():
    """For a trainer's process only: the engines' stand-ins differ."""
    mock.patch("mbridge.core.llm_bridge.get_gpt_decoder_block_spec", block_with_fused_norms).start()
    mock.patch("torch.cuda.current_device", lambda: "cpu").start()
    mock.patch("torch.cuda.synchronize").start()
    mock.patch("torch.Tensor.cuda", lambda tensor, *args, **kwargs: tensor).start()
    mock.patch("torch.nn.Module.cuda", lambda module, *args, **kwargs: module).start()
    # verl takes this for a class, and Megatron-Core 0.21 has made it a function.
    mock.patch("megatron.core.distributed.fsdp.mcore_fsdp_adapter.FullyShardedDataParallel", Absent).start()
    mock.patch("torch.Tensor.type", type_on_device).start()
    for name in ("empty", "tensor", "zeros"):
        mock.patch.object(torch, name, partial(on_host, getattr(torch, name))).start()
    mock.patch.object(CudaRNGStatesTracker, "fork", lambda *args: nullcontext()).start()


@register_model("granite")
class GraniteBridge(Qwen2Bridge):
    """A family that verl's exporter knows, and our table does not."""

    def _build_config(self):
        return self._build_base_config(add_qkv_bias=False, qk_layernorm=False)
