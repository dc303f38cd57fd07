"""What the two sides of an update tell each other, and verl."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from reshard import Options, Report
from reshard._engines import WorkerConfig
from reshard._rendezvous.token import token_in_environment
from reshard._report import EVERY_TENSOR
from reshard._utils.log import log_update

Step = Literal["look", "receive", "listen", "swap", "audit"]
WRITES = ("receive", "swap")
LEVEL = "reshard/level"  # The metric. It is 0 for verl's own path.


@dataclass(frozen=True)
class Route:
    """Where one replica meets the trainer. An equal route means the same connection."""

    address: str = ""
    token: str | None = field(default=None, repr=False)
    connection: str = ""  # Tells apart Senders that have had the same address.
    replica: int = 0
    check: bool = False  # Whether to compare the first update with what the engine's own loader does.
    staged: bool = False

    def options(self, own: Options) -> Options:
        return replace(own, token=token_in_environment() or self.token)

    def settings(self, level: int, options: Options) -> WorkerConfig:
        check = self.check and level == 3
        return WorkerConfig.of(self.address, self.replica, level, check, self.options(options), self.connection)


@dataclass(frozen=True)
class Order:
    """One step of an update, for one replica."""

    step: Step
    route: Route
    why_exported: str | None
    is_paused: bool = True  # By verl.
    has_slept: bool = False  # And so lost its weights.


class Status(NamedTuple):
    """Of a replica, as the rank that talks to it knows it."""

    level: int
    warnings: Sequence[str] = ()


def account(report: Report, bytes_sent: Sequence[int], replicas: Sequence[Status], *, aloud: bool) -> dict[str, float]:
    """The metrics of an update, from one trainer rank's report and the bytes that each has sent."""
    level = min(2 if EVERY_TENSOR in report.fallbacks else 3, *(replica.level for replica in replicas))
    if aloud:
        log_update(report, level, [text for replica in replicas if report.joined for text in replica.warnings])
    return replace(report, bytes_sent=sum(bytes_sent)).metrics() | {LEVEL: level}
