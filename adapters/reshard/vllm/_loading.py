"""The conditions under which vLLM's loaders run. Only vLLM's workers import this."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

from vllm.config import set_current_vllm_config
from vllm.platforms import current_platform
from vllm.transformers_utils.repo_utils import get_hf_file_bytes
from vllm.utils.torch_utils import set_default_torch_dtype


def _is_no_cast(record: logging.LogRecord) -> bool:
    """vLLM warns of each tensor that its loader rounds. With a trainer's wider weights, that is as it should be."""
    return not str(record.msg).startswith("Attempted to load weight %s with dtype")


@contextlib.contextmanager
def as_at_start(config: Any) -> Iterator[None]:
    log = logging.getLogger("vllm.model_executor.models.utils")
    log.addFilter(_is_no_cast)
    try:
        with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype):
            yield
    finally:
        log.removeFilter(_is_no_cast)


def ready_for_repacking(module: Any) -> None:
    """On vLLM's CPU platform, only a new kernel packs the experts."""
    if current_platform.is_cpu() and getattr(getattr(module, "quant_method", None), "moe_kernel", None) is not None:
        module.quant_method.moe_kernel = None


def config_text(config: Any) -> str | None:
    model = config.model_config
    text = get_hf_file_bytes("config.json", model.hf_config_path or model.model, model.revision)
    return text.decode() if text else None
