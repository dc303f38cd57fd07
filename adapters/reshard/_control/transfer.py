"""What the Coordinator needs of a way to move weights."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from concurrent.futures import Future
from typing import Any

from reshard._control.replica import Replica
from reshard._report import EngineReport


class Transfer(ABC):
    """The write of an update, and nothing before or after it. The methods are in the order of their calls.

    Those that take a replica run on a thread for each, on the rank that drives it. The others run on every rank.
    """

    is_staged = False  # The engines receive while they serve, and are paused only to swap.

    def connect(self, anew: bool) -> None:  # noqa: B027
        """With `anew`, a replica no longer has the connection that it had."""

    def prepare(self, replica: Replica) -> None:  # noqa: B027
        """Comes before the pause. What it raises is a refusal, which leaves the engine as it is."""

    @abstractmethod
    def start(self, version: int, replicas: Sequence[int]) -> Any:
        """Sends to these replicas, or begins to."""

    @abstractmethod
    def deliver(self, replica: Replica, started: Future[Any]) -> None:
        """Runs beside `start`, whose outcome `started` will have. Returns when the replica has all the weights."""

    def finish(
        self, started: Future[Any], lost: Collection[int], pause: float, warnings: Sequence[str]
    ) -> EngineReport | None:
        """`lost` are the replicas that have failed since `start`. `pause` and `warnings` are of the others."""
        return None

    def close(self) -> None:  # noqa: B027
        """Also follows a failure, after which there is no telling what is left of a connection."""
