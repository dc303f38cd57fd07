"""Connects the sockets that carry buckets between hosts: only between processes that exchange any.

Of the two, the earlier process listens, only while they connect. It tells its port and a new secret through the
session, which only those with the token are in, and admits those who say that secret. No process waits for another
within a step, so a failure anywhere is raised everywhere at once.
"""

import hmac
import json
import os
import secrets
import select
import threading
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import wait
from contextlib import ExitStack, closing, suppress
from typing import NamedTuple

from reshard._core import Session, address_of_interface
from reshard._errors import PeerError, SystemError
from reshard._rendezvous import handshake, sockets
from reshard._rendezvous.acceptor import MOST_UNAUTHENTICATED
from reshard._rendezvous.address import Address
from reshard._rendezvous.messages import JoinResult
from reshard._rendezvous.wire import MalformedError, Wire, checked, number_of, parse, text_of
from reshard._utils.deadline import POLL_SECONDS, Deadline, in_background

# The one that chooses the interface for PyTorch's own traffic between CPUs.
INTERFACE_VARIABLE = "GLOO_SOCKET_IFNAME"
DIAL_SECONDS = 30.0


class End(NamedTuple):
    """The other end of a socket."""

    process: int
    number: int  # Among the sockets to that process.


class Listener:
    """Admits `callers` on a thread of its own, since more may dial than the system would queue."""

    def __init__(self, ip: str, callers: Collection[End]) -> None:
        self.admitted: dict[End, Wire] = {}
        self._callers = callers
        self._secret = secrets.token_hex(32)
        self._unauthenticated: dict[int, Wire] = {}  # By descriptor, the oldest first.
        self._poller = select.poll()
        self._is_closing = threading.Event()
        with ExitStack() as stack:
            self._socket = stack.enter_context(sockets.listen(Address(ip, 0)))
            self.invitation = json.dumps({"ip": ip, "port": self._socket.getsockname()[1], "secret": self._secret})
            self.finished = in_background(self._admit_all, daemon=True)
            stack.pop_all()

    def close(self) -> None:
        self._is_closing.set()
        wait([self.finished])
        self._socket.close()
        for wire in [*self._unauthenticated.values(), *self.admitted.values()]:
            wire.socket.close()

    def _admit_all(self) -> None:
        self._poller.register(self._socket, select.POLLIN)
        while len(self.admitted) < len(self._callers) and not self._is_closing.is_set():
            for descriptor, _ in self._poller.poll(POLL_SECONDS * 1000):
                if descriptor == self._socket.fileno():
                    self._accept()
                elif descriptor in self._unauthenticated:
                    self._authenticate(descriptor)

    def _accept(self) -> None:
        if len(self._unauthenticated) >= len(self._callers) + MOST_UNAUTHENTICATED:
            self._take(next(iter(self._unauthenticated))).socket.close()
        with suppress(BlockingIOError, ConnectionError):
            wire = Wire(sockets.accept(self._socket))
            self._unauthenticated[wire.socket.fileno()] = wire
            self._poller.register(wire.socket, select.POLLIN)

    def _authenticate(self, descriptor: int) -> None:
        with suppress(OSError):
            if (message := self._unauthenticated[descriptor].try_receive(handshake.MOST_BYTES)) is None:
                return
            is_invited = hmac.compare_digest(text_of(message.get("secret")).encode(), self._secret.encode())
            end = End(*(checked(message.get(field), int) for field in End._fields))
            if is_invited and end in self._callers and end not in self.admitted:
                self.admitted[end] = self._take(descriptor)
                return
        self._take(descriptor).socket.close()

    def _take(self, descriptor: int) -> Wire:
        self._poller.unregister(descriptor)
        return self._unauthenticated.pop(descriptor)


def connect(session: Session, joined: JoinResult, interrupted: threading.Event) -> None:
    """Every process calls it, once the session has a connection."""
    names, timeout = joined.names, joined.membership.options["timeout"]
    ends = list(numbered(session.network_peers()))
    callers = {end for end in ends if end.process > joined.process}
    listener: Listener | None = None
    wires: dict[End, Wire] = {}

    def new_deadline() -> Deadline:
        """It ends before the others give up on this process, as its error says more."""
        return Deadline(min(timeout / 2, DIAL_SECONDS), interrupted)

    def listen() -> str:
        nonlocal listener
        if not callers:
            return ""
        listener = stack.enter_context(closing(Listener(ip_to_listen_at(joined), callers)))
        return listener.invitation

    def dial() -> str:
        for end in (end for end in ends if end not in callers):
            fields = parse(invitations[end.process], dict)
            address = Address(text_of(fields.get("ip")), number_of(fields.get("port"), 1, 65535))
            try:
                wires[end] = Wire(stack.enter_context(sockets.dial(address.host, address.port, new_deadline())))
            except OSError as error:
                remedy = f"{INTERFACE_VARIABLE} chooses the interface that it listens on"
                raise SystemError(f"cannot reach {names[end.process]} at {address}: {error}; {remedy}") from error
            wires[end].send({"process": joined.process, "number": end.number, "secret": text_of(fields.get("secret"))})
        return ""

    def start() -> str:
        if listener:
            waiting = new_deadline()
            while not wait([listener.finished], POLL_SECONDS).done:
                if not waiting.has_time():
                    late = min(callers - listener.admitted.keys())
                    raise PeerError(f"{names[late.process]} has dialled, but did not arrive")
            listener.finished.result()
            wires.update(listener.admitted)
        session.start_network([wires[end].socket.detach() for end in ends])
        return ""

    with ExitStack() as stack:
        invitations = session.gather("listening for the network's sockets", listen)
        if any(invitations):
            session.gather("dialling the network's sockets", dial)
            session.gather("accepting the network's sockets", start)
        elif ends:
            raise MalformedError(f"{names[ends[0].process]} does not listen")


def numbered(peers: Sequence[int]) -> Iterator[End]:
    counts: Counter[int] = Counter()
    for peer in peers:
        yield End(peer, counts[peer])
        counts[peer] += 1


def ip_to_listen_at(joined: JoinResult) -> str:
    if joined.membership.is_one_host:
        return "127.0.0.1"
    interface = os.environ.get(INTERFACE_VARIABLE, "").partition(",")[0]
    return address_of_interface(interface) if interface else joined.own_ip
