"""NCCL communicators that run at the same time on one GPU can deadlock, and each replica's link has its own."""

import threading
from collections.abc import Iterable


class Turns:
    """Links that use NCCL go after all others, one at a time, and in the same order on every trainer rank.

    The others would do no harm by copying, but freeing GPU memory waits for every kernel, and holds up launches.
    """

    def __init__(self, replicas: Iterable[int]) -> None:
        self._changed = threading.Condition()
        self._running = set(replicas)
        self._queued: set[int] = set()

    def wait(self, replica: int) -> None:
        """Returns when `replica` has the GPU to itself, which lasts until its `end`."""
        with self._changed:
            self._running.discard(replica)
            self._queued.add(replica)
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._running and min(self._queued) == replica)

    def end(self, replica: int) -> None:
        with self._changed:
            self._running.discard(replica)
            self._queued.discard(replica)
            self._changed.notify_all()
