from dataclasses import dataclass

from reshard._report import Report


@dataclass(frozen=True, kw_only=True)
class EngineReport(Report):
    """An update of inference engines. Its `pause` is the longest from a request to pause to the answer to resume."""

    level: int
    """3 for shard to shard, 2 for whole tensors."""

    def metrics(self, prefix: str = "reshard/") -> dict[str, float]:
        return super().metrics(prefix) | {f"{prefix}level": self.level}
