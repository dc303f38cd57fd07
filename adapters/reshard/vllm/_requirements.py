"""What an update cannot do in vLLM: the ways to run it that rule out any update, and its draft model."""

from typing import Any

import torch

from reshard import InputError
from reshard._engines.weight_state import sample_of
from reshard.vllm import _releases

_WITHOUT_WEIGHTS = ("ngram", "ngram_gpu", "suffix", "extract_hidden_states")

STALE_DRAFT = (
    "vLLM's draft model is not updated, so ever fewer of its tokens will be accepted; update it with vLLM's own calls, "
    "or leave out speculative_config"
)


def unsupported_reason(model: torch.nn.Module, config: Any) -> str | None:
    offload, load_format = config.offload_config, config.load_config.load_format
    methods = {type(getattr(module, "quant_method", None)).__name__ for module in model.modules()}
    features = {
        "LoRA, whose wrappers hide the base weights from the loader": config.lora_config is not None,
        "EPLB, which moves experts between updates": config.parallel_config.enable_eplb,
        "weight offloading, which moves parameters": offload.prefetch.offload_group_size or offload.uva.cpu_offload_gb,
        "torchao, whose parameters are no plain tensors": config.model_config.quantization == "torchao",
        "Humming kernels, which repack a layer only once": any(name.startswith("Humming") for name in methods),
        "weights from a cache, which other processes share": load_format == "ipc_cache",
        "weights copied from a peer (model_share), which it cannot load again": load_format == "model_share",
    }
    if found := next((name for name, is_there in features.items() if is_there), None):
        return f"reshard cannot update a vLLM that uses {found}"
    for module in model.modules():
        if validate := getattr(module, "validate_weight_reload", None):
            try:
                validate()
            except Exception as error:
                return f"vLLM cannot reload {type(module).__name__}: {error}"
    return None


def has_draft(config: Any) -> bool:
    return config.speculative_config is not None and config.speculative_config.method not in _WITHOUT_WEIGHTS


def refuse_blank_draft(worker: Any) -> None:
    """The weights must be awake. Only the values tell, as anyone may have woken them, or loaded the draft anew."""
    if not _releases.may_have_slept(worker) or (draft := _releases.draft_of(worker)) is None:
        return
    shared = {one.data_ptr() for one in worker.model_runner.get_model().parameters()}
    matrices = [one for one in draft.parameters() if one.dim() > 1 and one.numel() and one.data_ptr() not in shared]
    samples = [sample_of(one).view(one.dtype).float() for one in matrices if one.is_contiguous()]
    if samples and not ((values := torch.cat(samples)).any() and values.isfinite().all()):
        raise InputError(
            "sleep at level 2 has discarded vLLM's draft model, which an update does not write; restart vLLM, and "
            "sleep at level 1 or, from vLLM 0.32, give it --sleep-preserve-parameter-names 'draft.*'"
        )
