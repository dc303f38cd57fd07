"""The draft model of speculative decoding, which no update writes."""

from typing import Any

import torch

from reshard._engines.weight_state import sample_of
from reshard._errors import InputError
from reshard.vllm import _releases

_WITHOUT_WEIGHTS = ("ngram", "ngram_gpu", "suffix", "extract_hidden_states")

STALE = (
    "vLLM's draft model is not updated, so ever fewer of its tokens will be accepted; update it with vLLM's own calls, "
    "or leave out speculative_config"
)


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
