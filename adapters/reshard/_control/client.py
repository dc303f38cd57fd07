"""What the Coordinator needs of an engine."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from reshard import PeerError
from reshard._engines import WeightState, WorkerReply, WorkerRequest

INCOMPLETE = "incomplete"  # The weight version of an engine that must not serve.


class EngineStatus(NamedTuple):
    version: str
    weights: WeightState
    is_serving: bool
    is_local: bool = False  # All its workers are on this host.
    is_in_process: bool = False  # One of its workers is in this process, and can get its bytes by direct copies.
    has_lost_connection: bool = False  # Its workers no longer have the connection that this client gave them.
    unsupported_reason: str | None = None  # Why its workers can take no update from a Sender.


class EngineClient(ABC):
    """The calls to one engine, in the order of an update. `str` of a client names the engine in errors.

    Each call blocks, and raises PeerError after a deadline. The caller supplies the threads, and keeps the order.
    """

    @abstractmethod
    def status(self, last_version: str | None) -> EngineStatus:
        """An engine with another version than the caller last saw may have been restarted, with other arguments."""

    @abstractmethod
    def pause(self) -> None: ...

    @abstractmethod
    def wake_weights(self) -> bool:
        """Gives the weights their memory back, if they sleep. Returns whether they have kept their values."""

    @abstractmethod
    def call_workers(self, request: WorkerRequest, *, is_serving: bool) -> list[WorkerReply]:
        """Has every worker take a step. An engine that `is_serving` goes on with its requests afterwards."""

    def post_process(self) -> None:  # noqa: B027
        """Has the engine repack the new weights, unless its workers have."""

    @abstractmethod
    def flush(self) -> None:
        """Empties the caches, which are of the old weights."""

    @abstractmethod
    def set_version(self, version: str) -> None: ...

    def wake_cache(self) -> None:  # noqa: B027
        """Gives the KV cache its memory back, if that can be done without resuming."""

    @abstractmethod
    def resume(self) -> None: ...

    def abort(self, *, was_paused: bool) -> bool:
        """Follows a failure, and closes what the update has opened in the engine. Returns whether it may serve, as far
        as this client knows. Raises only if the engine may be serving although it must not."""
        return True

    def disconnect(self) -> None:  # noqa: B027
        """Frees what the engine keeps for a connection that has ended. It never raises."""

    def needs_this_thread(self) -> bool:
        """Whether the engine cannot answer while the calling thread waits."""
        return False


@contextmanager
def naming_timeout(engine: object, call: str, seconds: float) -> Iterator[None]:
    """Turns a TimeoutError into the PeerError that a client owes its caller."""
    try:
        yield
    except TimeoutError:
        raise PeerError(f"{engine} did not answer {call} within {seconds:g} s") from None
