import errno
import secrets
import time
import weakref
from collections.abc import Iterable
from dataclasses import asdict

from reshard._errors import Error, Failure, InputError, PeerError, SystemError
from reshard._rendezvous.acceptor import Acceptor
from reshard._rendezvous.address import Address
from reshard._rendezvous.messages import TRAINER_GROUP, JoinRequest, JoinResult, Membership, absentees, check_ranks
from reshard._rendezvous.token import REMEDY, Token
from reshard._utils.deadline import POLL_SECONDS, Deadline

NEWS_SECONDS = 0.1
STRAGGLER_SECONDS = 2.0


class RendezvousServer:
    """Listens at the address, and on that interface alone, from when it is made."""

    def __init__(self, address: Address, token: Token, check_ins: int = 0, farewell: float = 0) -> None:
        """Before it closes, it waits up to `farewell` seconds for that many trainer ranks to have checked in."""
        self.sender = secrets.token_hex(16)  # Tells it from an earlier or a later one at the same address.
        try:
            self._acceptor = Acceptor(address, token, self.sender)
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                raise InputError(f"the address {address} is taken; reshard needs a port of its own") from error
            kind = InputError if error.errno in (errno.EADDRNOTAVAIL, errno.EACCES) else SystemError
            raise kind(f"trainer rank 0 cannot listen at {address}: {error.strerror}") from error
        self.address = Address(address.host, self._acceptor.port)
        self.close = weakref.finalize(self, self._acceptor.stop, check_ins, farewell)

    def meet(self, card: JoinRequest, deadline: Deadline) -> JoinResult:
        acceptor = self._acceptor
        with acceptor.desk:
            acceptor.called.add(card.room)
            try:
                self._fill(card, deadline)
                guests = sorted(acceptor.guests(card.room).items(), key=lambda guest: guest[1].place)
                roster = Membership.of([card, *(card for _, card in guests)])
            except Error as error:
                # Ranks with wrong arguments start together, and those that are a moment late should hear why, too.
                if isinstance(error, InputError):
                    acceptor.desk.wait(min(STRAGGLER_SECONDS, deadline.seconds))
                news = PeerError(f"{card.name} was interrupted") if deadline.is_interrupted else error
                self.turn_away([card.room], news)
                if card.room != TRAINER_GROUP:
                    acceptor.called_off[card.room] = Failure.of(news)
                raise
            finally:
                acceptor.called.remove(card.room)
                acceptor.departed = [other for other in acceptor.departed if other.room != card.room]
            wires = [acceptor.hand_over(visit) for visit, _ in guests]
            if card.room > TRAINER_GROUP:
                acceptor.refused = ""
            elif card.room == TRAINER_GROUP:
                acceptor.tell(acceptor.rooms(), "")
        fields = asdict(roster)
        for process, wire in enumerate(wires, 1):
            wire.send({"process": process, "roster": fields}, deadline.seconds)
        # It reaches the engine by the way that the engine's last rank came.
        return JoinResult(card, 0, roster, wires, wires[-1].socket.getsockname()[0] if wires else "")

    def waiting(self) -> list[int]:
        """The replicas whose engine ranks have all come."""
        with self._acceptor.desk:
            rooms = [room for room in self._acceptor.rooms() if room > TRAINER_GROUP]
            return [room for room in rooms if not absentees(self._acceptor.guests(room).values(), ["engine"])]

    def reopen(self) -> None:
        """While no trainer rank is in an update: the rooms that were called off in the last can be met in again."""
        with self._acceptor.desk:
            self._acceptor.called_off.clear()

    def turn_away(self, rooms: Iterable[int] | None, error: Error) -> None:
        """Those who wait there, or anywhere, raise `error`."""
        with self._acceptor.desk:
            for room in self._acceptor.rooms() if rooms is None else rooms:
                for visit in self._acceptor.guests(room):
                    self._acceptor.turn_away(visit, {"failure": Failure.of(error)})

    def _fill(self, own: JoinRequest, deadline: Deadline) -> None:
        acceptor = self._acceptor
        sides = ["trainer"] if own.room == TRAINER_GROUP else ["trainer", "engine"]
        next_news = 0.0
        while True:
            if own.room in acceptor.called_off:
                raise acceptor.called_off[own.room].error()
            acceptor.sweep(own.room)
            cards = [own, *acceptor.guests(own.room).values()]
            check_ranks(cards)
            if not (absent := absentees(cards, sides)):
                return
            if acceptor.trouble:
                raise SystemError(f"trainer rank 0 cannot accept another rank's connection: {acceptor.trouble}")
            never = absentees([*cards, *(card for card in acceptor.departed if card.room == own.room)], sides)
            news = (
                f"{never} never joined {self.address}" if never else f"{absent} joined {self.address}, but left again"
            )
            if acceptor.refused:
                news += f"; a process at {acceptor.refused} was refused for its token, so perhaps {REMEDY}"
            if not deadline.has_time():
                raise PeerError(f"{news} (waited {deadline.seconds:g} s)")
            # A guest's deadline may end first, and then it too can say whom it waited for.
            if time.monotonic() >= next_news:
                next_news = time.monotonic() + NEWS_SECONDS
                acceptor.tell(acceptor.rooms() if own.room == TRAINER_GROUP else [own.room], news)
            # A look at a large room takes a while, in which the acceptor can let nobody in.
            acceptor.desk.wait(min(POLL_SECONDS, 0.002 * len(cards)))
