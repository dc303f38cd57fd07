"""Finds the receivers that a sender's own thread has made for its address.

A thread cannot be inside send() and receive() at once, so the sender drives those sinks as well as its source.
"""

import os
import threading
from dataclasses import dataclass, field
from weakref import WeakSet

from reshard._options import Options
from reshard._rendezvous.address import Address
from reshard._transfer.callbacks import SinkCallbacks


@dataclass(eq=False)
class LocalEndpoint:
    """A sender or a receiver, for as long as it is open."""

    address: Address
    thread: threading.Thread = field(default_factory=threading.current_thread)
    hosted: frozenset[int] = frozenset()  # The replicas whose receivers a sender drives, whichever thread made them.

    def is_beside(self, other: "LocalEndpoint") -> bool:
        is_near = self.thread is other.thread or self._hosts(other) or other._hosts(self)
        return is_near and self.address.is_same_as(other.address)

    def _hosts(self, other: "LocalEndpoint") -> bool:
        return isinstance(other, LocalReceiver) and other.replica in self.hosted


@dataclass(eq=False, kw_only=True)
class LocalReceiver(LocalEndpoint):
    replica: int
    port: SinkCallbacks
    options: Options


_lock = threading.Lock()
_seats: WeakSet[LocalEndpoint] = WeakSet()


def _forget_seats() -> None:
    """Those of a forked process's parent are not beside its own."""
    _seats.clear()
    _lock.release()


os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_forget_seats)


def enter(seat: LocalEndpoint) -> None:
    with _lock:
        _seats.add(seat)


def leave(seat: LocalEndpoint) -> None:
    with _lock:
        _seats.discard(seat)


def _beside(seat: LocalEndpoint) -> list[LocalEndpoint]:
    with _lock:
        seats = list(_seats)
    return [other for other in seats if other is not seat and other.is_beside(seat)]


def lodgers_of(sender: LocalEndpoint) -> list[LocalReceiver]:
    return sorted(
        (seat for seat in _beside(sender) if isinstance(seat, LocalReceiver)), key=lambda seat: seat.port.rank
    )


def has_sender(receiver: LocalReceiver) -> bool:
    return any(not isinstance(seat, LocalReceiver) for seat in _beside(receiver))
