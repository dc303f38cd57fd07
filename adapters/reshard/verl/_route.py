"""What the two sides of an update tell each other, and verl."""

import logging
from dataclasses import dataclass

from reshard import Options, Report
from reshard._tracing import Settings

log = logging.getLogger("reshard")


@dataclass(frozen=True)
class Route:
    """Where one replica meets the trainer. An equal route means the same connection."""

    address: str
    replica: int
    check: bool  # Whether to compare the shards with what the engine's own loader makes.

    def settings(self, level: int, options: Options) -> Settings:
        return Settings.of(self.address, self.replica, level, self.check and level == 3, options)


def account(report: Report) -> dict[str, float]:
    """Logs an update, and returns its metrics."""
    for name, why in report.fallbacks.items() if report.connect else ():
        log.warning("%s travels whole: %s", name, why)
    metrics = {
        "reshard/connect_seconds": report.connect,
        "reshard/prepare_seconds": report.prepare,
        "reshard/stream_seconds": report.stream,
        "reshard/commit_seconds": report.commit,
        "reshard/pause_seconds": report.pause,
        "reshard/rank0_bytes_sent": report.bytes_sent,
        "reshard/fallback_tensors": len(report.fallbacks),
    }
    log.info("Updated to step %s: %s", report.version, metrics)
    return metrics
