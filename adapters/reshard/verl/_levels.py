"""Chooses the level of an update. Level 0 is verl's own path."""

import os
from typing import Any

from verl.utils.import_utils import load_class_from_fqn

from reshard import InputError
from reshard._utils.log import log
from reshard.sglang._arguments import LOADER, why_no_shards
from reshard.verl._settings import KEY, Settings, engine_arguments
from reshard.vllm import WorkerExtension

EXTENSION = "reshard.verl.vllm.WorkerExtension"


def way_of(level: int) -> str:
    return f"at level {level}" if level else "by verl's own path"


def is_written_by_verl(level: int, config: Any) -> bool:
    """Whether verl's adapter gives the engine its weights. vLLM's level 1 is verl's own buckets."""
    return level == 0 or (level == 1 and config.name == "vllm")


class Levels:
    """All ranks choose the same."""

    def __init__(self, config: Any, settings: Settings) -> None:
        """`config` is verl's for the rollout."""
        self._config, self._settings = config, settings
        self._explained: set[int] = set()
        self.unsupported_reason = _unsupported_reason(config)  # Of level 3. The engine may yet tell of one.

    def choose(self, hf_config: Any, why_exported: str | None, *, is_colocated: bool) -> int:
        wanted, why, is_vllm = self._settings.level, self.unsupported_reason, self._config.name == "vllm"
        if why_stock := self._why_stock(hf_config, why_exported, is_colocated):
            level = self.step_down(0, why_stock)
        elif is_vllm and why:
            level = self.step_down(1, why)
        elif wanted == 1 and (is_vllm or is_colocated):  # Groups that come whole from another job are SGLang's level 2.
            level = 1
        elif why := why or (why_exported and f"the weights come from verl's exporter, as {why_exported}"):
            level = self.step_down(2, why)
        else:
            level = max(2, wanted or 3)
        if is_colocated and level < 2 and (name := self._settings.proof):
            raise InputError(f"{KEY}.{name} is set, but a colocated update {way_of(level)} cannot have it: remove it")
        return level

    def step_down(self, level: int, why: str) -> int:
        """Refuses if the user asked for more than `level`, and says why once if they left it open."""
        self._settings.require(max(level, 1), why)  # verl's own path, too, gathers and sends in groups.
        if self._settings.level is None and os.environ["RANK"] == "0" and level not in self._explained:
            log.warning("Updating %s: %s", way_of(level), why)
            self._explained.add(level)
        return level

    def _why_stock(self, hf_config: Any, why_exported: str | None, is_colocated: bool) -> str | None:
        """Why only verl's own path gives the engine what it needs, or we would add nothing to it."""
        config, settings = self._config, self._settings
        stored = getattr(hf_config, "quantization_config", None)
        if (config.qat or {}).get("enable"):
            return "the rollout is quantized by quantization-aware training"
        if config.quantization == "fp8":
            if why := why_exported or self.unsupported_reason or (settings.level in (1, 2) and "another level is set"):
                return f"only sharded updates (level=3) quantize to FP8, and {why}"
        elif config.quantization or engine_arguments(config).get("quantization") or stored:
            return "the rollout is quantized, and not by rollout.quantization=fp8"
        if config.mtp is not None and config.mtp.enable:
            return "the model has MTP layers, which are for a draft model"
        if config.disaggregation.enabled:
            return "prefill and decode run on separate servers"
        if why_exported and is_colocated and not (settings.level or settings.proof):
            return f"verl must gather the weights anyway, as {why_exported}"
        return None


def _unsupported_reason(config: Any) -> str | None:
    arguments = engine_arguments(config)
    if config.name == "vllm":
        name = arguments.get("worker_extension_cls")
        has_ours = name == EXTENSION or (name and issubclass(load_class_from_fqn(name), WorkerExtension))
        return None if has_ours else f"rollout.engine_kwargs.vllm.worker_extension_cls is not {EXTENSION}"
    if LOADER not in (arguments.get("custom_weight_loader") or ()):
        return f"rollout.engine_kwargs.sglang.custom_weight_loader lacks {LOADER}"
    why = why_no_shards(arguments)
    return why and f"SGLang {why}"
