"""What the two sides of an update tell each other, and verl."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from reshard import Options, Report
from reshard._driving.updater import EVERY_TENSOR
from reshard._tracing import Settings

log = logging.getLogger("reshard")

Step = Literal["look", "receive", "listen", "swap", "audit"]
WRITES = ("receive", "swap")


@dataclass(frozen=True)
class Route:
    """Where one replica meets the trainer. An equal route means the same connection."""

    address: str = ""
    connection: str = ""  # Tells apart Senders that have had the same address.
    replica: int = 0
    check: bool = False  # Whether to compare the shards with what the engine's own loader makes.
    staged: bool = False

    def settings(self, level: int, options: Options) -> Settings:
        settings = Settings.of(self.address, self.replica, level, self.check and level == 3, options)
        return replace(settings, staged=self.staged, connection=self.connection)


@dataclass(frozen=True)
class Order:
    """One step of an update, for one replica."""

    step: Step
    route: Route
    why_exported: str | None
    is_paused: bool = True  # By verl.
    has_slept: bool = False  # And so lost its weights.


def account(report: Report, bytes_sent: Sequence[int], *, aloud: bool) -> dict[str, float]:
    """The metrics of an update, from one trainer rank's report and the bytes that each has sent."""
    metrics = replace(report, bytes_sent=sum(bytes_sent)).metrics()
    if aloud:
        for name, why in report.fallbacks.items() if report.connect else ():
            log.warning("%s travels whole: %s", "Every tensor" if name == EVERY_TENSOR else name, why)
        log.info("Updated to step %s: %s", report.version, metrics)
    return metrics
