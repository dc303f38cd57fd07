"""What the tracer must know of vLLM. Only vLLM's workers import this, and step down if they cannot."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any
from weakref import WeakSet

import torch
from vllm.model_executor.layers.attention.attention import set_default_quant_scales
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod, KVCacheScaleParameter
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.model_loader.reload.layerwise import LAYERWISE_INFO
from vllm.model_executor.model_loader.reload.meta import capture_layer_to_meta, to_meta_tensor
from vllm.model_executor.model_loader.reload.sanitize import restore_layer_refs
from vllm.utils.deep_gemm import is_deep_gemm_e8m0_used

from reshard.vllm import _releases
from reshard.vllm._adapter import VllmAdapter
from reshard.vllm._loading import as_at_start, ready_for_repacking

_CACHE_SCALES = ("q_scale", "k_scale", "v_scale", "prob_scale")

_cleared: WeakSet[torch.nn.Module] = WeakSet()  # Of their dummy scales.


def _has_cache_scales(module: torch.nn.Module) -> bool:
    return isinstance(getattr(module, "quant_method", None), BaseKVCacheMethod)


def _has_stock_bias(module: torch.nn.Module) -> bool:
    """A model that wants another kind puts in a bare parameter."""
    return isinstance(module, LinearBase | ParallelLMHead) and hasattr(getattr(module, "bias", None), "weight_loader")


def _constants(old: Any, new: Any, seen: set[int]) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """The tensors that two builds of an MoE kernel have made for themselves, such as strides and products of scales."""
    if old is new or type(old) is not type(new) or id(old) in seen or isinstance(old, torch.nn.Module):
        return
    seen.add(id(old))
    if type(old) is torch.Tensor:
        is_alike = (old.shape, old.dtype, old.device) == (new.shape, new.dtype, new.device) and old.is_contiguous()
        if is_alike and old.untyped_storage().data_ptr() != new.untyped_storage().data_ptr():
            yield old, new
    elif ".fused_moe." in type(old).__module__:
        for name, value in getattr(old, "__dict__", {}).items():
            yield from _constants(value, vars(new).get(name), seen)


class TracedVllmAdapter(VllmAdapter):
    def __init__(self, worker: Any, *, in_session: bool) -> None:
        super().__init__(worker, in_session=in_session)
        self._with_cache_scales = set(filter(_has_cache_scales, self.model.modules()))

    def load_weights(self, weights: Iterable[tuple[str, torch.Tensor]]) -> None:
        with _releases.loading_in_parts(), as_at_start(self._config):
            super().load_weights(weights)

    def as_loaded(self, module: torch.nn.Module) -> Mapping[str, torch.Tensor]:
        if module in self._with_cache_scales:
            with torch.device(self.device()), as_at_start(self._config):
                return {name: KVCacheScaleParameter() for name in _CACHE_SCALES}
        # vLLM records most parameters as they are built, for its own reloading.
        info = LAYERWISE_INFO.get(module)
        recorded = info.restore_metadata[0] if info else {}
        forms = {name: restore_layer_refs(to_meta_tensor(form), module) for name, form in recorded.items()}
        if others := {name: live for name, live in super().as_loaded(module).items() if name not in recorded}:
            # Of those that it would have recorded, post-processing has made these.
            made = capture_layer_to_meta(module)[0] if info else {}
            forms |= {name: to_meta_tensor(live) for name, live in others.items() if name not in made}
        if _has_stock_bias(module):  # It may be in no record, though AMX kernels widen it and Marlin pads it.
            layer: Any = module
            size = getattr(layer, "output_size_per_partition", None) or layer.output_size
            forms["bias"].data = torch.empty(size, dtype=layer.params_dtype, device="meta")
        if "input_scale_ub" in forms:  # It comes from the config, and sleep may have dropped it.
            method: Any = module.quant_method
            bound = method.quant_config.input_scale_ub
            forms["input_scale_ub"] = torch.nn.Parameter(torch.tensor(float(bound), device=self.device()), False)
        for form in forms.values():
            # Online quantisation wraps a loader, to run the post-processing from within it.
            while getattr(getattr(form, "weight_loader", None), "__name__", "") == "online_process_loader":
                form.weight_loader = form.weight_loader.__wrapped__
        return forms

    def repacks(self, module: torch.nn.Module) -> bool:
        return isinstance(getattr(module, "quant_method", None), QuantizeMethodBase)

    def repack(self, module: Any) -> None:
        method = module.quant_method
        self._clear_dummy_scales(module)
        vars(module).pop(_releases.REPACKED_FLAG, None)
        kernel = getattr(method, "moe_kernel", None)
        ready_for_repacking(module)
        with as_at_start(self._config):
            if (shared_experts := getattr(module, "shared_expert_online_loader", None)) is not None:
                shared_experts.finalize(module)
            method.process_weights_after_loading(module)
        for old, new in _constants(kernel, getattr(method, "moe_kernel", None), set()):
            new.data = old.copy_(new)  # CUDA graphs hold the old address.
        if hasattr(module, "update_param_tp_status"):
            module.update_param_tp_status()

    def finish(self) -> None:
        for module in self._with_cache_scales:
            self._clear_dummy_scales(module)
        with as_at_start(self._config):
            _releases.finalize(self.model, self._config, self.device())

    def is_optional(self, name: str) -> bool:
        return name.rpartition(".")[2] in (*_CACHE_SCALES, "input_scale_ub")

    def is_padded(self, parameter: torch.Tensor) -> bool:
        return getattr(parameter, "fill_on_reload", False)

    def needs_power_of_two_scales(self) -> bool:
        is_fp8 = self._config.model_config.quantization == "fp8"
        return super().needs_power_of_two_scales() or (is_fp8 and bool(is_deep_gemm_e8m0_used()))

    def _clear_dummy_scales(self, module: torch.nn.Module) -> None:
        """A dummy start makes the cache's scales random, and a trainer seldom has any to put in their place."""
        if self._started_with_dummies and module in self._with_cache_scales and module not in _cleared:
            set_default_quant_scales(module)
            _cleared.add(module)
