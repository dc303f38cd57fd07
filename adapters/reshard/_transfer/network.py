"""Connects the sockets that carry buckets between hosts: only between processes that exchange any.

Of the two, the earlier process listens, only while they connect. It tells its port and a new token through the session,
and the later one proves that token as at the rendezvous. A process waits within a step only for another's acceptor
thread, so a failure anywhere is raised everywhere at once.
"""

import json
import os
import threading
from contextlib import ExitStack
from dataclasses import asdict

from reshard._core import Session, address_of_interface
from reshard._errors import PeerError, SystemError
from reshard._rendezvous import sockets
from reshard._rendezvous.acceptor import Acceptor
from reshard._rendezvous.address import Address
from reshard._rendezvous.client import RendezvousClient
from reshard._rendezvous.messages import JoinRequest, JoinResult, Rank
from reshard._rendezvous.token import Token, new_token
from reshard._rendezvous.wire import MalformedError, Wire, checked, number_of, parse
from reshard._utils.deadline import Deadline

# The one that chooses the interface for PyTorch's own traffic between CPUs.
INTERFACE_VARIABLE = "GLOO_SOCKET_IFNAME"
DIAL_SECONDS = 30.0


def connect(session: Session, joined: JoinResult, interrupted: threading.Event) -> None:
    """Every process calls it, once the session has a connection."""
    names, timeout, peers = joined.names, joined.membership.options["timeout"], session.network_peers()
    callers = [peer for peer in peers if peer > joined.process]
    seconds = min(timeout / 2, DIAL_SECONDS)  # It gives up before the others give up on it, as its error says more.
    acceptor: Acceptor | None = None
    wires: dict[int, Wire] = {}

    def listen() -> str:
        nonlocal acceptor
        if not callers:
            return ""
        ip, token = ip_to_listen_at(joined), new_token()
        acceptor = Acceptor(Address(ip, 0), Token.find(token), expected=len(callers))
        stack.callback(acceptor.stop)
        return json.dumps({"ip": ip, "port": acceptor.port, "token": token})

    def dial() -> str:
        for peer in (peer for peer in peers if peer < joined.process):
            fields, deadline = parse(listeners[peer], dict), Deadline(seconds, interrupted)
            address = Address(checked(fields.get("ip"), str), number_of(fields.get("port"), 1, 65535))
            try:
                wire = Wire(stack.enter_context(sockets.dial(address.host, address.port, deadline)))
                RendezvousClient(address, Token(checked(fields.get("token"), str).encode())).authenticate(
                    wire, deadline
                )
            except OSError as error:
                remedy = f"{INTERFACE_VARIABLE} chooses the interface that it listens on"
                raise SystemError(f"cannot reach {names[peer]} at {address}: {error}; {remedy}") from error
            ranks = {"trainer": [], "engine": [Rank(joined.process, len(names))]}
            wire.send(asdict(JoinRequest(0, ranks, "", {"timeout": timeout}, None)))
            wires[peer] = wire
        return ""

    def accept() -> str:
        deadline = Deadline(seconds, interrupted)
        for caller in callers:
            assert acceptor
            if not (wire := acceptor.take(0, caller, deadline)):
                raise PeerError(f"{names[caller]} has dialled, but did not arrive")
            stack.enter_context(wire.socket)
            wires[caller] = wire
        session.start_network([wires[peer].socket.detach() for peer in peers])
        return ""

    with ExitStack() as stack:
        listeners = session.gather("listening for the network's sockets", listen)
        if not any(listeners):
            if peers:
                raise MalformedError(f"{names[peers[0]]} does not listen")
            return
        try:
            session.gather("dialling the network's sockets", dial)
        except SystemError as error:
            if acceptor and acceptor.error:  # The process that dialled knows only that it was cut off.
                raise SystemError(f"{names[joined.process]} cannot accept a socket: {acceptor.error}") from error
            raise
        session.gather("accepting the network's sockets", accept)


def ip_to_listen_at(joined: JoinResult) -> str:
    if joined.membership.is_one_host:
        return "127.0.0.1"
    interface = os.environ.get(INTERFACE_VARIABLE, "").partition(",")[0]
    return address_of_interface(interface) if interface else joined.own_ip
