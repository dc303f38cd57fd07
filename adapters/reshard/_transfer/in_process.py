"""Finds the receivers that a sender's own thread has made for its address.

A thread cannot be inside send() and receive() at once, so the sender writes those sinks itself.
"""

import os
import threading
from dataclasses import dataclass, field
from weakref import WeakSet

from reshard._rendezvous.address import Address
from reshard._transfer.callbacks import SinkCallbacks


@dataclass(eq=False)
class LocalEndpoint:
    """A receiver if it has a `sink`, and otherwise a sender. It can be found until it is closed or dropped."""

    address: Address
    sink: SinkCallbacks | None = None
    attached: frozenset[int] = frozenset()  # The replicas that a sender writes, whichever thread made their receivers.
    thread: threading.Thread = field(default_factory=threading.current_thread)

    def __post_init__(self) -> None:
        with _lock:
            _endpoints.add(self)

    def close(self) -> None:
        with _lock:
            _endpoints.discard(self)

    def sinks(self) -> list[SinkCallbacks]:
        """Returns those that this sender writes."""
        return sorted((one.sink for one in _listed() if one.sink and _writes(self, one)), key=lambda sink: sink.rank)

    def has_sender(self) -> bool:
        return any(not one.sink and _writes(one, self) for one in _listed())


_lock = threading.Lock()
_endpoints: WeakSet[LocalEndpoint] = WeakSet()


def _listed() -> list[LocalEndpoint]:
    with _lock:
        return list(_endpoints)


def _writes(sender: LocalEndpoint, receiver: LocalEndpoint) -> bool:
    is_attached = receiver.sink is not None and receiver.sink.replica in sender.attached
    return (is_attached or sender.thread is receiver.thread) and sender.address.is_same_as(receiver.address)


def _clear_after_fork() -> None:
    _endpoints.clear()
    _lock.release()


os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_clear_after_fork)
