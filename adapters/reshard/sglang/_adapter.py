"""SGLang's ModelAdapter. This module alone uses the insides of SGLang's ranks."""

import inspect
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import torch

from reshard import InputError
from reshard._engines import ModelAdapter
from reshard.sglang import _releases
from reshard.sglang._whole.checkpoint import read_config

_POST_PROCESS = "process_weights_after_loading"
_CACHE_SCALES = ("k_scale", "v_scale")
# Models whose loader changes what is in no tensor, so that a trace cannot see it.
_UNTRACEABLE = {"sglang.srt.models.deepseek_ocr": "the loader clears a cache of the vision encoder's position tables"}


def _own_parameters(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    return dict(module.named_parameters(recurse=False, remove_duplicate=False))


def _forms(parameters: Mapping[str, torch.Tensor]) -> dict[str, tuple[torch.Size, torch.dtype]]:
    return {name: (parameter.shape, parameter.dtype) for name, parameter in parameters.items()}


def _is_plain(module: torch.nn.Module) -> bool:
    """Whether its parameters are still those that it was built with."""
    method = getattr(module, "quant_method", None)
    if getattr(module, "use_intel_amx_backend", False):
        return False
    if method is None:
        return True
    # TRT-LLM's kernels have even unquantized experts cut into blocks, along a fourth axis.
    return type(method).__name__.startswith("Unquantized") and all(p.dim() < 4 for p in module.parameters(False))


def _is_computed(module: torch.nn.Module, name: str) -> bool:
    """Whether it is a scale that starts as ones, and that SGLang works out as it quantizes the layer to FP8."""
    config = getattr(getattr(module, "quant_method", None), "quant_config", None)
    return name.endswith("weight_scale") and not getattr(config, "is_checkpoint_fp8_serialized", True)


class SglangAdapter(ModelAdapter):
    loads_on_threads = True

    def __init__(self, model: torch.nn.Module, *, in_session: bool) -> None:
        """With `in_session`, SGLang follows each step with end_weight_update, which post-processes the weights."""
        super().__init__(model)
        self._in_session = in_session
        self._names = {module: name for name, module in model.named_modules()}
        self._derived_early: set[str] = set()
        self._deriving: dict[Any, None] = {}  # The modules whose post_load_weights the loader calls, in its order.

    def load_weights(self, weights: Iterable[tuple[str, torch.Tensor]]) -> None:
        # A loader ends by rebuilding derived state. That is put off until `finish`, when all has arrived.
        deriving = [module for module in self._names if hasattr(type(module), "post_load_weights")]
        for module in deriving:
            vars(module)["post_load_weights"] = partial(self._defer, module)
        self._clear_loader_caches()
        try:
            super().load_weights(weights)
        finally:
            self._clear_loader_caches()
            for module in deriving:
                del vars(module)["post_load_weights"]

    def _defer(self, module: torch.nn.Module, *arguments: Any, **keywords: Any) -> None:
        self._deriving[module] = None

    def _clear_loader_caches(self) -> None:
        for module in self._names:
            vars(module).pop("_cached_params_dict", None)
            if discard := getattr(type(module), "discard_pending_weight_halves", None):
                discard(module)

    def as_loaded(self, module: torch.nn.Module) -> Mapping[str, torch.Tensor]:
        if _is_plain(module) or not _own_parameters(module):
            return _own_parameters(module)
        built = _own_parameters(self._meta_model.get_submodule(self._names[module]))
        for name in filter(lambda name: _is_computed(module, name), built):
            ones = torch.ones_like(built[name], device=self.device())
            built[name] = torch.nn.Parameter(ones, requires_grad=False)
        for name in filter(built.__contains__, _CACHE_SCALES):
            # Sleep blanks the parameter, and a trainer seldom has one. SGLang keeps its value on the host too.
            if (value := getattr(module, f"{name}_float")) is not None:
                scale = torch.full_like(built[name], value, device=self.device())
                built[name] = torch.nn.Parameter(scale, requires_grad=False)
        return built

    @cached_property
    def _meta_model(self) -> torch.nn.Module:
        """The model as it was built, with no memory."""
        from sglang.srt.configs.load_config import LoadConfig
        from sglang.srt.configs.model_config import ModelConfig
        from sglang.srt.model_executor import model_runner
        from sglang.srt.model_loader import loader
        from sglang.srt.model_loader.utils import set_default_torch_dtype

        try:
            config, load_config = ModelConfig.from_server_args(_releases.server_args()), LoadConfig()
            if self.device().type == "cpu":
                config = model_runner.adjust_config_with_unaligned_cpu_tp(
                    config, load_config, _releases.server_args().tp_size
                )
            quantization = loader._get_quantization_config(config, load_config)
            with set_default_torch_dtype(config.dtype), torch.device("meta"):
                model: torch.nn.Module = loader._initialize_model(config, load_config, quantization)
        except Exception as error:
            raise InputError(
                f"SGLang repacked {type(self.model).__name__} after loading it, and it cannot be built on the meta "
                f"device to learn how it was before: {error!r}"
            ) from error
        return model

    def repacks(self, module: torch.nn.Module) -> bool:
        method = getattr(module, "quant_method", None)
        return hasattr(method, _POST_PROCESS) and bool(_own_parameters(module)) and not self._is_left_to_sglang(module)

    def _is_left_to_sglang(self, module: Any) -> bool:
        """Whether begin_weight_update has unpacked it, for end_weight_update to pack again."""
        if not self._in_session:
            return False
        from sglang.srt.layers.quantization.base_config import QuantizeMethodBase

        nothing = QuantizeMethodBase.restore_weights_before_loading
        restores = getattr(type(module.quant_method), "restore_weights_before_loading", nothing) is not nothing
        return restores and _forms(self.as_loaded(module)) == _forms(_own_parameters(module))

    def repack(self, module: Any) -> None:
        name = self._names[module]
        if name.endswith("kv_b_proj") and not _is_plain(module):
            # Latent attention's matrices are cut from this layer as it is loaded, so they cannot wait for `finish`.
            self._derive([name])
            self._derived_early.add(name)
        getattr(module.quant_method, _POST_PROCESS)(module)

    def finish(self) -> None:
        early, self._derived_early = self._derived_early, set()
        if early:
            self._derive([name for m, name in self._names.items() if name.endswith("kv_b_proj") and _is_plain(m)])
        else:
            for module in self._deriving:
                module.post_load_weights()

    def _derive(self, layers: Sequence[str]) -> None:
        for module in self._deriving:
            if "weight_names" not in inspect.signature(module.post_load_weights).parameters:
                raise InputError(f"{type(module).__name__} cannot rebuild its derived state one layer at a time")
            prefix = f"{self._names[module]}.".lstrip(".")
            module.post_load_weights(weight_names=[f"{name.removeprefix(prefix)}.weight" for name in layers])

    def is_optional(self, name: str) -> bool:
        module, _, attribute = name.rpartition(".")
        return attribute in _CACHE_SCALES or _is_computed(self.model.get_submodule(module), attribute)

    def is_known_release(self) -> bool:
        return _releases.is_known()

    def is_loaded(self) -> bool:
        return bool(_releases.server_args().load_format != "dummy")

    def needs_power_of_two_scales(self) -> bool:
        from sglang.srt.layers import deep_gemm_wrapper

        return super().needs_power_of_two_scales() or bool(deep_gemm_wrapper.DEEPGEMM_SCALE_UE8M0)

    def config_json(self) -> str | None:
        return read_config(_releases.server_args().model_path)

    def no_shards_reason(self) -> str | None:
        if missing := _releases.missing_convention():
            return f"SGLang {_releases.installed()} has no {missing}, so there is no telling which writes are safe"
        for module in self._names:
            if why := getattr(module, "_direct_weight_update_error", None) or _UNTRACEABLE.get(type(module).__module__):
                return str(why)
        return None

    def after_step(self) -> None:
        if self._in_session:
            _skip_once(self._post_processed)

    @cached_property
    def _post_processed(self) -> list[torch.nn.Module]:
        return list(filter(self._is_post_processed, self._names))

    def _is_post_processed(self, module: torch.nn.Module) -> bool:
        try:
            return self.repacks(module)
        except InputError:  # Then the update was refused, and the module is as it was.
            return True


def _skip_once(modules: Iterable[Any]) -> None:
    """Has the coming end_weight_update leave these alone: post-processing most layers twice corrupts them."""
    waiting: dict[int, set[torch.nn.Module]] = {}

    def stand_in(method: Any) -> Any:
        def process(module: torch.nn.Module) -> None:
            if module not in waiting[id(method)]:
                getattr(type(method), _POST_PROCESS)(method, module)
                return
            waiting[id(method)].remove(module)
            if not waiting[id(method)]:
                delattr(method, _POST_PROCESS)

        return process

    for module in modules:
        waiting.setdefault(id(module.quant_method), set()).add(module)
        setattr(module.quant_method, _POST_PROCESS, stand_in(module.quant_method))
