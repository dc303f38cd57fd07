"""Carries buckets between hosts, over a Gloo group of its own."""

import json
import os
import secrets
import threading
import weakref
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from datetime import timedelta
from functools import partial
from queue import SimpleQueue
from typing import Any

import torch
import torch.distributed as dist

from reshard._core import Session, Ticket
from reshard._errors import PeerError
from reshard._meeting.address import Address
from reshard._meeting.cards import Meeting
from reshard._meeting.wire import number_of, parse, text_of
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


class Directory:
    """The store in which Gloo's ranks look one another up. Anyone can write to it, so it is open only for that long."""

    def __init__(self, ip: str, timeout: float) -> None:
        # Left to itself, a store would listen on every interface.
        listener = Address(ip, 0).listen()
        self.port: int = listener.getsockname()[1]
        limit = timedelta(seconds=timeout)
        serve = partial(dist.TCPStore, ip, self.port, None, True, limit, False, master_listen_fd=listener.detach())
        # It listens until its last reference goes, so no other is made: a traceback would keep one.
        try:
            self._store = serve()
        except NotImplementedError:  # In PyTorch 2.6, only the older server takes a socket.
            self._store = serve(use_libuv=False)

    def close(self) -> None:
        del self._store


class Gloo:
    def __init__(self, group: Any, process: int, processes: int) -> None:
        self._group = group
        self._sends = Waiter()
        self._receives = Waiter()
        peers = [peer for peer in range(processes) if peer != process]
        self.close = weakref.finalize(self, shut_down, self._group, peers, (self._sends, self._receives))

    def send(self, peer: int, bucket: torch.Tensor, ticket: Ticket) -> None:
        self._sends.add(self._group.send([bucket], peer, BUCKET_TAG), ticket)

    def receive(self, peer: int, bucket: torch.Tensor, ticket: Ticket) -> None:
        self._receives.add(self._group.recv([bucket], peer, BUCKET_TAG), ticket)


def connect(session: Session, meeting: Meeting, ip: str, patience: Patience) -> Gloo:
    """Collective. `ip` is this host's on the way to the trainer. Gloo's own guess, by name, is often loopback."""
    process, processes = meeting.process, len(meeting.roster.names)
    interface = os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
    # Our own deadline comes first, and says more.
    timeout = timedelta(seconds=patience.seconds + 60)
    groups = []

    def open_directory() -> str:
        if process != 0:
            return ""
        directory = stack.enter_context(closing(Directory(meeting.host_ip, patience.seconds)))
        return json.dumps({"port": directory.port, "prefix": secrets.token_hex(16)})

    def make_group() -> Any:
        backend: Any = dist.ProcessGroupGloo
        options = backend._Options()
        options._timeout = timeout
        make_device = partial(backend.create_device, **({"interface": interface} if interface else {"hostname": ip}))
        try:
            options._devices = [make_device(lazy_init=False)]
        except TypeError:  # Older releases always connect at once.
            options._devices = [make_device()]
        store = dist.TCPStore(meeting.host_ip, port, None, False, timeout, False)
        return backend(dist.PrefixStore(prefix, store), process, processes, options)

    def watch() -> None:
        if ending := session.ending():
            raise PeerError(ending[0])

    def join() -> str:
        if (group := patience.call(make_group, watch)) is None:
            raise PeerError(f"Gloo did not connect within {patience.seconds:g} s, from {interface or ip}")
        groups.append(group)
        return ""

    with ExitStack() as stack:
        notice = parse(session.gather("opening Gloo's store", open_directory)[0], dict)
        port, prefix = number_of(notice.get("port"), 1, 65535), text_of(notice.get("prefix"))
        session.gather("connecting Gloo", join)
    return Gloo(groups[0], process, processes)


def shut_down(group: Any, peers: Sequence[int], waiters: Sequence[Waiter]) -> None:
    # A wait that times out closes all of this process's connections. Nothing else ends the transfers under way.
    for peer in peers:
        with suppress(RuntimeError):
            group.recv([torch.empty(1)], peer, UNUSED_TAG).wait(timedelta(milliseconds=1))
    for waiter in waiters:
        waiter.stop()
