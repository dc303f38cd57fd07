"""Carries buckets between hosts, over a Gloo group of its own."""

import os
import threading
import weakref
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from queue import SimpleQueue
from typing import Any

import torch
import torch.distributed as dist

from reshard._core import Ticket
from reshard._errors import PeerError
from reshard._patience import Patience

BUCKET_TAG = 0
UNUSED_TAG = 1


class Waiter:
    """Gloo's transfers cannot be polled, so a thread waits for each in turn, which is the order the emitter needs."""

    def __init__(self) -> None:
        self._queue: SimpleQueue[tuple[Any, Ticket] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._wait, name="reshard-gloo", daemon=True)
        self._thread.start()

    def add(self, work: Any, ticket: Ticket) -> None:
        self._queue.put((work, ticket))

    def stop(self) -> None:
        self._queue.put(None)
        # The garbage collector may run this on any thread.
        if threading.current_thread() is not self._thread:
            self._thread.join(timeout=5)

    def _wait(self) -> None:
        for work, ticket in iter(self._queue.get, None):
            try:
                work.wait()
            except RuntimeError as error:
                ticket.punch(str(error).partition("\n")[0] or "Gloo failed")
            else:
                ticket.punch()


class Gloo:
    def __init__(self, store: dist.Store, process: int, processes: int, ip: str, patience: Patience) -> None:
        """`ip` is this host's on the way to the trainer. Gloo's own guess, by the host's name, is often loopback."""
        backend: Any = dist.ProcessGroupGloo
        options = backend._Options()
        # Our own deadline comes first, and says more.
        options._timeout = timedelta(seconds=patience.seconds + 60)
        interface = os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
        options._devices = [backend.create_device(**({"interface": interface} if interface else {"hostname": ip}))]
        self._group: Any = patience.call(lambda: backend(store, process, processes, options))
        if self._group is None:
            raise PeerError(f"Gloo did not connect within {patience.seconds:g} s, from {interface or ip}")
        self._sends = Waiter()
        self._receives = Waiter()
        peers = [peer for peer in range(processes) if peer != process]
        self.close = weakref.finalize(self, shut_down, self._group, peers, (self._sends, self._receives))

    def send(self, peer: int, bucket: torch.Tensor, ticket: Ticket) -> None:
        self._sends.add(self._group.send([bucket], peer, BUCKET_TAG), ticket)

    def receive(self, peer: int, bucket: torch.Tensor, ticket: Ticket) -> None:
        self._receives.add(self._group.recv([bucket], peer, BUCKET_TAG), ticket)


def shut_down(group: Any, peers: Sequence[int], waiters: Sequence[Waiter]) -> None:
    # A wait that times out closes all of this process's connections. Nothing else ends the transfers under way.
    for peer in peers:
        with suppress(RuntimeError):
            group.recv([torch.empty(1)], peer, UNUSED_TAG).wait(timedelta(milliseconds=1))
    for waiter in waiters:
        waiter.stop()
