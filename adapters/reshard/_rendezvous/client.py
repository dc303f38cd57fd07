"""The end of the rendezvous that every process but trainer rank 0 has."""

import select
import socket
import time
from contextlib import suppress
from dataclasses import asdict

from reshard._errors import Error, Failure, InputError, PeerError
from reshard._rendezvous import handshake, sockets
from reshard._rendezvous.address import Address
from reshard._rendezvous.handshake import ClientHandshake
from reshard._rendezvous.messages import STATUS_SECONDS, TRAINER_GROUP, JoinRequest, JoinResult, Membership
from reshard._rendezvous.token import Token
from reshard._rendezvous.wire import MOST_BYTES, MalformedError, Message, Wire, checked, number_of
from reshard._utils.deadline import POLL_SECONDS, Deadline

CANCEL_SECONDS = 2.0
DIAL_SECONDS = 10.0


class RendezvousClient:
    def __init__(self, address: Address, token: Token, sender_id: str | None = None) -> None:
        """A trainer rank belongs to one sender, which by default is the first that it joins."""
        self.address = address
        self._token = token
        self._sender_id = sender_id

    def join(self, request: JoinRequest, deadline: Deadline) -> JoinResult:
        try:
            return self._join(request, deadline)
        except PeerError:
            if deadline.is_interrupted and request.ranks["trainer"] and request.group_id > TRAINER_GROUP:
                self._cancel(request)
            raise

    def connect(self, deadline: Deadline) -> tuple[Wire, str]:
        """Waits for the server, and returns an authenticated wire to it and the id of its sender."""
        reason = f"nothing listens at {self.address}"
        for _ in deadline.tries():
            if connection := _dial(self.address, deadline):
                reason = f"it does not answer at {self.address}, or something else has taken that address"
                try:
                    wire = Wire(connection)
                    return wire, self.authenticate(wire, deadline)
                except BaseException as error:
                    connection.close()
                    if isinstance(error, MalformedError):
                        taken = f"the address {self.address} is taken by something other than a reshard sender"
                        raise InputError(taken) from error
                    if not isinstance(error, OSError):
                        raise
        raise PeerError(f"trainer rank 0 never joined: {reason} (waited {deadline.seconds:g} s)")

    def authenticate(self, wire: Wire, deadline: Deadline, greeting: Message | None = None) -> str:
        """Returns the id of the server's sender. `greeting` is the first message, if that has been read."""
        greeting = next_message(wire, deadline, handshake.MOST_BYTES) if greeting is None else greeting
        begun = ClientHandshake(self._token, self.address, Address(*wire.socket.getpeername()[:2]), greeting)
        wire.send(begun.reply())
        begun.check(next_message(wire, deadline, handshake.MOST_BYTES))
        return begun.sender_id

    def register(self, rank: int, arrival: int, deadline: Deadline) -> bool:
        """Returns whether its sender is there, and has had no earlier `arrival` of this trainer rank."""
        if connection := _dial(self.address, deadline):
            with connection, suppress(OSError):
                wire = Wire(connection)
                if (greeting := next_message(wire, deadline, handshake.MOST_BYTES)).get("sender") == self._sender_id:
                    self.authenticate(wire, deadline, greeting)
                    wire.send({"register": rank, "arrival": arrival})
                    return next_message(wire, deadline).get("arrival") == arrival
        return False

    def _cancel(self, request: JoinRequest) -> None:
        """Otherwise the other trainer ranks would wait on, and keep other replicas waiting."""
        deadline = Deadline(CANCEL_SECONDS)
        with suppress(Error, OSError):
            wire, sender_id = self.connect(deadline)
            with wire.socket:
                if sender_id == self._sender_id:
                    wire.send({"cancel": request.group_id, "reason": f"{request.name} was interrupted"})
                    next_message(wire, deadline)

    def _join(self, request: JoinRequest, deadline: Deadline) -> JoinResult:
        wire, sender_id = self.connect(deadline)
        try:
            # It may have been frozen, and replaced. Its weights are not those of the trainer that is there now.
            if request.ranks["trainer"] and self._sender_id not in (None, sender_id):
                raise InputError(f"{request.name} belongs to an earlier trainer at {self.address}; make a new Sender")
            wire.send(asdict(request), deadline.seconds)
            joined = self._await_membership(wire, request, deadline)
        except BaseException:
            wire.socket.close()
            raise
        self._sender_id = sender_id
        return joined

    def _await_membership(self, wire: Wire, request: JoinRequest, deadline: Deadline) -> JoinResult:
        status, told_at = "", 0.0
        try:
            own_ip = wire.socket.getsockname()[0]
            while "status" in (message := next_message(wire, deadline)):
                status, told_at = checked(message["status"], str), time.monotonic()
            if "failure" in message:
                raise checked(message["failure"], Failure).error()
            membership = checked(message.get("membership"), Membership)
            process = number_of(message.get("process"), 1, membership.size - 1)
            return JoinResult(request, process, membership, membership.names, [wire], own_ip)
        except SilenceError:
            if not status:
                status = f"trainer rank 0 at {self.address} never joined: it has not called send(), or already has a "
                status += request.name
            elif time.monotonic() - told_at > 2 * STATUS_SECONDS:
                status = f"trainer rank 0 has fallen silent, and last said that {status}"
            raise PeerError(f"{status} (waited {deadline.seconds:g} s)") from None
        except OSError as error:
            raise PeerError(f"trainer rank 0 left {self.address} before all ranks had joined: {error}") from error


class SilenceError(TimeoutError):
    """No message came before the deadline."""


def next_message(wire: Wire, deadline: Deadline, most_bytes: int = MOST_BYTES) -> Message:
    poller = select.poll()
    poller.register(wire.socket, select.POLLIN)
    while (message := wire.try_receive(most_bytes)) is None:
        if not deadline.has_time():
            raise SilenceError(f"no answer within {deadline.seconds:g} s")
        poller.poll(POLL_SECONDS * 1000)
    return message


def _dial(address: Address, deadline: Deadline) -> socket.socket | None:
    for ip in address.resolve():
        with suppress(OSError):
            return sockets.dial(ip, address.port, deadline.at_most(DIAL_SECONDS))
    return None
