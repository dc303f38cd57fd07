"""What the tracer must know of vLLM. Only vLLM's workers import this."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any
from weakref import WeakSet

import torch
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.attention.attention import set_default_quant_scales
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod, KVCacheScaleParameter
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.model_loader.reload import layerwise, lifecycle, meta
from vllm.model_executor.model_loader.reload.sanitize import restore_layer_refs
from vllm.model_executor.model_loader.reload.types import WeightReloadValidator
from vllm.model_executor.model_loader.weight_utils import finalize_model_weights
from vllm.model_executor.utils import is_weights_pre_processed
from vllm.platforms import current_platform
from vllm.transformers_utils.repo_utils import get_hf_file_bytes
from vllm.utils.deep_gemm import is_deep_gemm_e8m0_used
from vllm.utils.torch_utils import set_default_torch_dtype

from reshard._errors import InputError
from reshard._tracing import Engine

_CACHE_SCALES = ("q_scale", "k_scale", "v_scale", "prob_scale")

_cleared: WeakSet[torch.nn.Module] = WeakSet()  # Of their dummy scales.


def _has_cache_scales(module: torch.nn.Module) -> bool:
    return isinstance(getattr(module, "quant_method", None), BaseKVCacheMethod)


def _has_stock_bias(module: torch.nn.Module) -> bool:
    """A model that wants another kind puts in a bare parameter."""
    return isinstance(module, LinearBase | ParallelLMHead) and hasattr(getattr(module, "bias", None), "weight_loader")


def _obstacle(model: torch.nn.Module, config: Any) -> str | None:
    offload = config.offload_config
    methods = {type(getattr(module, "quant_method", None)).__name__ for module in model.modules()}
    obstacles = {
        "LoRA, whose wrappers hide the base weights from the loader": config.lora_config is not None,
        "EPLB, which moves experts between updates": config.parallel_config.enable_eplb,
        "weight offloading, which moves parameters": offload.prefetch.offload_group_size or offload.uva.cpu_offload_gb,
        "torchao, whose parameters are no plain tensors": config.model_config.quantization == "torchao",
        "Humming kernels, which repack a layer only once": any(name.startswith("Humming") for name in methods),
        "weights from a cache, which other processes share": (
            config.load_config.load_format == "ipc_cache" or is_weights_pre_processed()
        ),
    }
    return next((name for name, is_there in obstacles.items() if is_there), None)


class VllmModel(Engine):
    def __init__(self, model: torch.nn.Module, config: Any, device: torch.device) -> None:
        super().__init__(model)
        self._config, self._device = config, device
        self._with_cache_scales = set(filter(_has_cache_scales, model.modules()))
        if obstacle := _obstacle(model, config):
            raise InputError(f"reshard cannot update a vLLM that uses {obstacle}")
        for module in model.modules():
            if isinstance(module, WeightReloadValidator):
                try:
                    module.validate_weight_reload()
                except Exception as error:
                    raise InputError(f"vLLM cannot reload {type(module).__name__}: {error}") from error

    def load_weights(self, weights: Iterable[tuple[str, torch.Tensor]]) -> None:
        # Some models insist on a whole checkpoint in each call, unless this is set.
        before, lifecycle._weight_update_active = lifecycle._weight_update_active, True
        try:
            with self._as_at_start():
                super().load_weights(weights)
        finally:
            lifecycle._weight_update_active = before

    def as_loaded(self, module: torch.nn.Module) -> Mapping[str, torch.Tensor]:
        if module in self._with_cache_scales:
            with torch.device(self._device), self._as_at_start():
                return {name: KVCacheScaleParameter() for name in _CACHE_SCALES}
        # vLLM records most parameters as they are built, for its own reloading.
        recorded = layerwise.LAYERWISE_INFO[module].restore_metadata[0] if module in layerwise.LAYERWISE_INFO else {}
        forms = {name: restore_layer_refs(meta.to_meta_tensor(form), module) for name, form in recorded.items()}
        for name, live in super().as_loaded(module).items():
            if name in meta.SKIP_TENSORS or not self._is_recorded(module):
                forms[name] = meta.to_meta_tensor(live)
        if _has_stock_bias(module):  # It is in no record, though AMX kernels widen it and Marlin pads it.
            layer: Any = module
            size = getattr(layer, "output_size_per_partition", None) or layer.output_size
            forms["bias"].data = torch.empty(size, dtype=layer.params_dtype, device="meta")
        if "input_scale_ub" in forms:  # It comes from the config, and sleep may have dropped it.
            method: Any = module.quant_method
            bound = method.quant_config.input_scale_ub
            forms["input_scale_ub"] = torch.nn.Parameter(torch.tensor(float(bound), device=self._device), False)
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
        vars(module).pop("_already_called_process_weights_after_loading", None)
        if current_platform.is_cpu() and getattr(method, "moe_kernel", None) is not None:
            method.moe_kernel = None  # Only a new kernel packs the experts.
        with self._as_at_start():
            if (shared_experts := getattr(module, "shared_expert_online_loader", None)) is not None:
                shared_experts.finalize(module)
            method.process_weights_after_loading(module)
        if hasattr(module, "update_param_tp_status"):
            module.update_param_tp_status()

    def finish(self) -> None:
        for module in self._with_cache_scales:
            self._clear_dummy_scales(module)
        with self._as_at_start():
            finalize_model_weights(self.model, self._device)

    def is_optional(self, name: str) -> bool:
        return name.rpartition(".")[2] in (*_CACHE_SCALES, "input_scale_ub")

    def is_padded(self, parameter: torch.Tensor) -> bool:
        return getattr(parameter, "fill_on_reload", False)

    def is_loaded(self) -> bool:
        return bool(self._config.load_config.load_format != "dummy")

    def wants_power_of_two_scales(self) -> bool:
        is_fp8 = self._config.model_config.quantization == "fp8"
        return super().wants_power_of_two_scales() or (is_fp8 and bool(is_deep_gemm_e8m0_used()))

    def device(self) -> torch.device:
        return self._device

    def config(self) -> str | None:
        model = self._config.model_config
        text = get_hf_file_bytes("config.json", model.hf_config_path or model.model, model.revision)
        return text.decode() if text else None

    def _clear_dummy_scales(self, module: torch.nn.Module) -> None:
        """A dummy start makes the cache's scales random, and a trainer seldom has any to put in their place."""
        if not self.is_loaded() and module in self._with_cache_scales and module not in _cleared:
            set_default_quant_scales(module)
            _cleared.add(module)

    @staticmethod
    def _is_recorded(module: torch.nn.Module) -> bool:
        is_skipped = type(module).__name__ in meta.SKIP_MODULES or getattr(module, "_skip_layerwise_reload", False)
        return module in layerwise.LAYERWISE_INFO and not is_skipped

    @contextlib.contextmanager
    def _as_at_start(self) -> Iterator[None]:
        with set_current_vllm_config(self._config), set_default_torch_dtype(self._config.model_config.dtype):
            yield
