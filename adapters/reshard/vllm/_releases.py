"""All that differs between releases of vLLM, found by feature. The comments say when each feature came.

Only vLLM's workers call this. It imports vLLM late, so that a name which has gone costs just the feature that needs it.
"""

import contextlib
import inspect
from collections.abc import Iterator
from importlib import import_module
from typing import Any

import torch

_OLDEST, _NEWEST = (0, 24), (0, 36)
_LOADER = "vllm.model_executor.model_loader"

# Attributes that the tracer sets or looks for, each with a module of vLLM that does the same. If one were renamed,
# nothing would raise.
REPACKED_FLAG = "_already_called_process_weights_after_loading"
_ATTRIBUTES = {
    REPACKED_FLAG: f"{_LOADER}.reload.layerwise",
    "online_process_loader": f"{_LOADER}.reload.layerwise",
    "restore_metadata": f"{_LOADER}.reload.layerwise",
    "moe_kernel": "vllm.model_executor.layers.fused_moe.fused_moe_method_base",
}
_ATTRIBUTES_WITH_SESSIONS = {
    "_weight_update_active": f"{_LOADER}.reload.lifecycle",
    "finalize_model_weights": f"{_LOADER}.weight_utils",
    "shared_expert_online_loader": f"{_LOADER}.utils",
    "update_param_tp_status": f"{_LOADER}.utils",
}


def version() -> str:
    return str(import_module("vllm").__version__)


def is_known() -> bool:
    return _OLDEST <= tuple(import_module("vllm").__version_tuple__[:2]) <= _NEWEST


# Loading.


def _has_sessions() -> bool:
    """From 0.34, every update lies between `start_reload` and `finish_reload`."""
    return hasattr(import_module(f"{_LOADER}.reload"), "start_reload")


def require_attributes() -> None:
    """Raises ImportError if one has gone."""
    for name, place in (_ATTRIBUTES | (_ATTRIBUTES_WITH_SESSIONS if _has_sessions() else {})).items():
        if name not in inspect.getsource(import_module(place)):
            raise ImportError(f"{place} has no {name}")


def start_reload(model: torch.nn.Module) -> None:
    reload = import_module(f"{_LOADER}.reload")
    (reload.start_reload if _has_sessions() else reload.initialize_layerwise_reload)(model)


def finish_reload(model: torch.nn.Module, config: Any, device: torch.device) -> None:
    reload = import_module(f"{_LOADER}.reload")
    if _has_sessions():
        reload.finish_reload(model, config.model_config, device)
    else:
        reload.finalize_layerwise_reload(model, config.model_config)


@contextlib.contextmanager
def loading_in_parts() -> Iterator[None]:
    """Outside a session, some models insist on a whole checkpoint in each call."""
    if not _has_sessions():
        yield
        return
    lifecycle: Any = import_module(f"{_LOADER}.reload.lifecycle")
    before, lifecycle._weight_update_active = lifecycle._weight_update_active, True
    try:
        yield
    finally:
        lifecycle._weight_update_active = before


def finalize(model: Any, config: Any, device: torch.device) -> None:
    """What vLLM does at start-up once every layer is repacked."""
    if _has_sessions():
        import_module(f"{_LOADER}.weight_utils").finalize_model_weights(model, device)
        return
    with_model = getattr(import_module(f"{_LOADER}.utils"), "HpcModule", ())  # Only from 0.25 to 0.29.
    for module in filter(is_attention, model.modules()):
        module.process_weights_after_loading(config.model_config.dtype)
        _refill_constants(module)
    for module in model.modules():
        _refresh_sinks(module)
        if isinstance(module, with_model):
            module.process_weights_after_loading(model)
    if hasattr(model, "process_weights_after_loading"):
        model.process_weights_after_loading()


def is_attention(module: torch.nn.Module) -> bool:
    layers = import_module("vllm.model_executor.layers.attention")
    if hasattr(layers, "is_deferred_attention_layer"):  # From 0.28.
        return bool(layers.is_deferred_attention_layer(module))
    return isinstance(module, layers.Attention | layers.MLAAttention | layers.MMEncoderAttention)


def _refill_constants(layer: Any) -> None:
    """Before 0.34, sleep discards all but buffers. For a quantised model, vLLM does not make these again."""
    for part in "qkv":
        if (limit := getattr(layer, f"{part}_range", None)) is not None:
            limit.fill_(getattr(import_module("vllm.envs"), f"{part.upper()}_SCALE_CONSTANT"))
        if (scale := getattr(layer, f"_{part}_scale_cpu", None)) is not None:  # On the GPU, for all its name.
            scale.fill_(getattr(layer, f"_{part}_scale_float"))


def _refresh_sinks(parent: torch.nn.Module) -> None:
    """Before 0.26, FlashInfer widens the attention sinks at start-up, and forgets the parameter that they are from."""
    for layer in filter(is_attention, parent.children()):
        kernel = getattr(layer, "impl", None)
        sinks = getattr(kernel, "sinks", None)
        if type(sinks) is torch.Tensor and not hasattr(kernel, "_sinks_source"):
            (source,) = (one for one in parent.parameters(recurse=False) if one.shape == sinks.shape)
            sinks.copy_(source)


# The worker.


def draft_of(worker: Any) -> torch.nn.Module | None:
    runner = worker.model_runner
    if hasattr(worker, "get_draft_model"):  # From 0.26.
        draft = worker.get_draft_model()
    else:
        draft = getattr(getattr(runner, "drafter", None) or getattr(runner, "speculator", None), "model", None)
    return draft if hasattr(draft, "parameters") else None


def tell_runner(worker: Any) -> None:
    """From 0.35, it derives parts of a draft model anew. Before, they are as stale as the rest of that."""
    if hasattr(worker.model_runner, "on_target_weights_replaced"):
        worker.model_runner.on_target_weights_replaced()


def _can_sleep(worker: Any) -> bool:
    model = worker.vllm_config.model_config
    return bool(model.enable_sleep_mode or model.enable_cumem_allocator)


def may_have_slept(worker: Any) -> bool:
    """From 0.26, a worker makes its backend when it first sleeps."""
    return worker._sleep_mode_backend is not None if hasattr(worker, "_sleep_mode_backend") else _can_sleep(worker)


def sleep_of(worker: Any) -> tuple[bool, bool] | None:
    """Whether the weights sleep, and whether any has no copy on the host; or None if there is no telling.

    vLLM's API tells neither from a pause.
    """
    if not may_have_slept(worker):
        return False, False
    backend = getattr(worker, "_sleep_mode_backend", None)
    try:
        if hasattr(backend, "_get_allocator"):  # From 0.35.
            allocator = backend._get_allocator()  # type: ignore[union-attr]
        elif getattr(worker.vllm_config.model_config, "sleep_mode_backend", "cumem") == "cumem":
            allocator = import_module("vllm.device_allocator").get_mem_allocator_instance()
        else:
            return None
        weights = [one for one in allocator.pointer_to_data.values() if one.tag == "weights"]
        if all(hasattr(one, "is_asleep") for one in weights):  # From 0.26.
            asleep = [one for one in weights if one.is_asleep]
            return bool(asleep), any(one.cpu_backup_tensor is None for one in asleep)
        is_dropped = bool(worker._sleep_saved_buffers)
        return is_dropped or any(one.cpu_backup_tensor is not None for one in weights), is_dropped
    except (AttributeError, ImportError):
        return None


def is_incomplete(worker: Any) -> bool:
    """Whether vLLM's guard, from 0.34, keeps the engine from reporting ready. Its set has False for the main model."""
    return False in getattr(worker, "_incomplete_weight_updates", ())


def set_incomplete(worker: Any, is_so: bool) -> None:
    if (guard := getattr(worker, "_incomplete_weight_updates", None)) is not None:
        (guard.add if is_so else guard.discard)(False)


def lends_memory(worker: Any) -> bool:
    """From 0.34, the KV cache fills the GPU by default, and an update can borrow it once it is cleared."""
    return bool(getattr(worker.vllm_config.cache_config, "enable_extensible_kv_cache", False))


def borrowing_memory(worker: Any) -> contextlib.AbstractContextManager[None] | None:
    """Returns None if the way to ask for it has changed."""
    if not lends_memory(worker):
        return contextlib.nullcontext()
    runner = worker.model_runner
    try:
        lend = import_module("vllm.v1.worker.extensible_kv_cache").kv_cache_lent_for_weight_update
        # Most updates are in place, and need less room than vLLM's own would.
        options = {"reclaimable": worker._kv_cache_reclaimable, "fail_if_short": False}
        return lend(runner.extensible_kv_cache, runner.get_model(), **options)  # type: ignore[no-any-return]
    except (AttributeError, ImportError, TypeError):
        return None


def losses(worker: Any) -> list[str]:
    """What this worker has, and we cannot use, as its names have changed."""
    are_lost = {
        "an engine that is left incomplete may still report that it is ready": (
            hasattr(worker, "has_incomplete_weight_update") and not hasattr(worker, "_incomplete_weight_updates")
        ),
        "an update cannot borrow the KV cache's memory, so set gpu_memory_utilization=0.9": (
            borrowing_memory(worker) is None
        ),
        "an engine that is paused or asleep is taken to have dropped its weights": sleep_of(worker) is None,
    }
    return [f"with this vLLM, {version()}, {what}" for what, is_lost in are_lost.items() if is_lost]
