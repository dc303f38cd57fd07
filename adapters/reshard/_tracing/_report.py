from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from reshard._report import Report


@dataclass(frozen=True, kw_only=True)
class EngineReport(Report):
    """An update of an inference engine."""

    level: int
    """3 for shard to shard, 2 for whole tensors."""
    checked: bool
    """Whether this update was compared with the engine's own loader."""

    @staticmethod
    def of(report: Report, *, level: int, checked: bool, fallbacks: Mapping[str, str] | None = None) -> "EngineReport":
        fields: dict[str, Any] = vars(report) | {"fallbacks": {**report.fallbacks, **(fallbacks or {})}}
        return EngineReport(**fields, level=level, checked=checked)
