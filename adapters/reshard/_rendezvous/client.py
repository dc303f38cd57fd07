import select
import socket
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict

from reshard._errors import Error, Failure, InputError, PeerError
from reshard._rendezvous import handshake, sockets
from reshard._rendezvous.acceptor import REPEAT_SECONDS
from reshard._rendezvous.address import Address
from reshard._rendezvous.handshake import ClientHandshake
from reshard._rendezvous.messages import TRAINER_GROUP, JoinRequest, JoinResult, Membership
from reshard._rendezvous.token import Token
from reshard._rendezvous.wire import MOST_BYTES, MalformedError, Message, Wire, checked, number_of, text_of
from reshard._utils.deadline import POLL_SECONDS, Deadline

CALL_OFF_SECONDS = 2.0
DIAL_SECONDS = 10.0


class RendezvousClient:
    def __init__(self, address: Address, token: Token, sender: str | None = None) -> None:
        """A trainer rank belongs to one `sender`, which by default is the first that it meets."""
        self.address = address
        self._token = token
        self._sender = sender

    def meet(self, card: JoinRequest, deadline: Deadline) -> JoinResult:
        try:
            return self._meet(card, deadline)
        except PeerError:
            if deadline.is_interrupted and card.ranks["trainer"] and card.room > TRAINER_GROUP:
                self._call_off(card)
            raise

    def waiting(self) -> list[int]:
        return []

    def reopen(self) -> None:
        pass

    def turn_away(self, rooms: Iterable[int] | None, error: Error) -> None:
        pass

    def close(self) -> None:
        pass

    def find_host(self, deadline: Deadline) -> tuple[Wire, str]:
        """Also returns the name of its sender."""
        trouble = f"nothing listens at {self.address}"
        while True:
            if connection := dial(self.address, deadline):
                trouble = f"it does not answer at {self.address}, or something else has taken that address"
                try:
                    wire = Wire(connection)
                    return wire, self._shake_hands(wire, next_message(wire, deadline, handshake.MOST_BYTES), deadline)
                except BaseException as error:
                    connection.close()
                    if isinstance(error, MalformedError):
                        taken = f"the address {self.address} is taken by something other than a reshard sender"
                        raise InputError(taken) from error
                    if not isinstance(error, OSError):
                        raise
            if not deadline.has_time():
                raise PeerError(f"trainer rank 0 never joined: {trouble} (waited {deadline.seconds:g} s)")
            time.sleep(POLL_SECONDS)

    def check_in(self, rank: int, arrival: int, deadline: Deadline) -> bool:
        """Whether its sender is there, and has had no earlier `arrival` of this trainer rank."""
        if connection := dial(self.address, deadline):
            with connection, suppress(OSError):
                wire = Wire(connection)
                if (greeting := next_message(wire, deadline, handshake.MOST_BYTES)).get("sender") == self._sender:
                    self._shake_hands(wire, greeting, deadline)
                    wire.send({"check_in": rank, "arrival": arrival})
                    return next_message(wire, deadline, MOST_BYTES).get("arrival") == arrival
        return False

    def _call_off(self, card: JoinRequest) -> None:
        """Otherwise the other trainer ranks would wait on, and keep other replicas waiting."""
        deadline = Deadline(CALL_OFF_SECONDS)
        with suppress(Error, OSError):
            wire, sender = self.find_host(deadline)
            with wire.socket:
                if sender == self._sender:
                    wire.send({"call_off": card.room, "reason": f"{card.name} was interrupted"})
                    next_message(wire, deadline, MOST_BYTES)

    def _meet(self, card: JoinRequest, deadline: Deadline) -> JoinResult:
        wire, sender = self.find_host(deadline)
        try:
            # It may have been frozen, and replaced. Its weights are not those of the trainer that is there now.
            if card.ranks["trainer"] and self._sender not in (None, sender):
                raise InputError(f"{card.name} belongs to an earlier trainer at {self.address}; make a new Sender")
            wire.send(asdict(card), deadline.seconds)
            meeting = self._await_roster(wire, card, deadline)
        except BaseException:
            wire.socket.close()
            raise
        self._sender = sender
        return meeting

    def _shake_hands(self, wire: Wire, greeting: Message, deadline: Deadline) -> str:
        dialled = Address(*wire.socket.getpeername()[:2])
        hands = ClientHandshake(self._token, self.address, dialled, greeting)
        wire.send(hands.reply())
        hands.check(next_message(wire, deadline, handshake.MOST_BYTES))
        return hands.sender

    def _await_roster(self, wire: Wire, card: JoinRequest, deadline: Deadline) -> JoinResult:
        usual = f"trainer rank 0 at {self.address} never joined: it has not called send(), or already has a {card.name}"
        news, told_at = "", 0.0
        try:
            own_ip = wire.socket.getsockname()[0]
            while "news" in (message := next_message(wire, deadline, MOST_BYTES)):
                news, told_at = text_of(message["news"]), time.monotonic()
            if "failure" in message:
                if len(pair := checked(message["failure"], list)) != 2:
                    raise MalformedError("a failure has no kind or no text")
                raise Failure(*map(text_of, pair)).error()
            roster = Membership.from_json(checked(message.get("roster"), dict))
            process = number_of(message.get("process"), 1, len(roster.names) - 1)
            return JoinResult(card, process, roster, [wire], own_ip)
        except SilenceError:
            if news and time.monotonic() - told_at > 2 * REPEAT_SECONDS:
                news = f"trainer rank 0 has fallen silent, and last said that {news}"
            raise PeerError(f"{news or usual} (waited {deadline.seconds:g} s)") from None
        except OSError as error:
            raise PeerError(f"trainer rank 0 left {self.address} before all ranks had joined: {error}") from error


class SilenceError(TimeoutError):
    pass


def next_message(wire: Wire, deadline: Deadline, most_bytes: int) -> Message:
    poller = select.poll()
    poller.register(wire.socket, select.POLLIN)
    while (message := wire.try_receive(most_bytes)) is None:
        if not deadline.has_time():
            raise SilenceError
        poller.poll(POLL_SECONDS * 1000)
    return message


def dial(address: Address, deadline: Deadline) -> socket.socket | None:
    for ip in address.resolve():
        with suppress(OSError):
            return sockets.dial(ip, address.port, deadline.at_most(DIAL_SECONDS))
    return None
