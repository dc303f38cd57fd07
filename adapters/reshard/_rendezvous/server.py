import errno
import secrets
import time
import weakref
from collections.abc import Iterable
from dataclasses import asdict

from reshard._errors import Error, InputError, PeerError, SystemError
from reshard._rendezvous.address import Address
from reshard._rendezvous.messages import CREW, Card, Meeting, Roster, absentees, check_ranks
from reshard._rendezvous.acceptor import Porter
from reshard._rendezvous.token import REMEDY, Token
from reshard._utils.deadline import POLL_SECONDS, Patience
from reshard._control.store_group import Failure

NEWS_SECONDS = 0.1
STRAGGLER_SECONDS = 2.0


class Host:
    """Listens at the address, and on that interface alone, from when it is made."""

    def __init__(self, address: Address, token: Token, check_ins: int = 0, farewell: float = 0) -> None:
        """Before it closes, it waits up to `farewell` seconds for that many trainer ranks to have checked in."""
        self.sender = secrets.token_hex(16)  # Tells it from an earlier or a later one at the same address.
        try:
            self._porter = Porter(address, token, self.sender)
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                raise InputError(f"the address {address} is taken; reshard needs a port of its own") from error
            kind = InputError if error.errno in (errno.EADDRNOTAVAIL, errno.EACCES) else SystemError
            raise kind(f"trainer rank 0 cannot listen at {address}: {error.strerror}") from error
        self.address = Address(address.host, self._porter.port)
        self.close = weakref.finalize(self, self._porter.stop, check_ins, farewell)

    def meet(self, card: Card, patience: Patience) -> Meeting:
        porter = self._porter
        with porter.desk:
            porter.called.add(card.room)
            try:
                self._fill(card, patience)
                guests = sorted(porter.guests(card.room).items(), key=lambda guest: guest[1].place)
                roster = Roster.of([card, *(card for _, card in guests)])
            except Error as error:
                # Ranks with wrong arguments start together, and those that are a moment late should hear why, too.
                if isinstance(error, InputError):
                    porter.desk.wait(min(STRAGGLER_SECONDS, patience.seconds))
                news = PeerError(f"{card.name} was interrupted") if patience.is_interrupted else error
                self.turn_away([card.room], news)
                if card.room != CREW:
                    porter.called_off[card.room] = Failure.of(news)
                raise
            finally:
                porter.called.remove(card.room)
                porter.departed = [other for other in porter.departed if other.room != card.room]
            wires = [porter.hand_over(visit) for visit, _ in guests]
            if card.room > CREW:
                porter.refused = ""
            elif card.room == CREW:
                porter.tell(porter.rooms(), "")
        fields = asdict(roster)
        for process, wire in enumerate(wires, 1):
            wire.send({"process": process, "roster": fields}, patience.seconds)
        # It reaches the engine by the way that the engine's last rank came.
        return Meeting(card, 0, roster, wires, wires[-1].socket.getsockname()[0] if wires else "")

    def waiting(self) -> list[int]:
        """The replicas whose engine ranks have all come."""
        with self._porter.desk:
            rooms = [room for room in self._porter.rooms() if room > CREW]
            return [room for room in rooms if not absentees(self._porter.guests(room).values(), ["engine"])]

    def reopen(self) -> None:
        """While no trainer rank is in an update: the rooms that were called off in the last can be met in again."""
        with self._porter.desk:
            self._porter.called_off.clear()

    def turn_away(self, rooms: Iterable[int] | None, error: Error) -> None:
        """Those who wait there, or anywhere, raise `error`."""
        with self._porter.desk:
            for room in self._porter.rooms() if rooms is None else rooms:
                for visit in self._porter.guests(room):
                    self._porter.turn_away(visit, {"failure": Failure.of(error)})

    def _fill(self, own: Card, patience: Patience) -> None:
        porter = self._porter
        sides = ["trainer"] if own.room == CREW else ["trainer", "engine"]
        next_news = 0.0
        while True:
            if own.room in porter.called_off:
                raise porter.called_off[own.room].error()
            porter.sweep(own.room)
            cards = [own, *porter.guests(own.room).values()]
            check_ranks(cards)
            if not (absent := absentees(cards, sides)):
                return
            if porter.trouble:
                raise SystemError(f"trainer rank 0 cannot accept another rank's connection: {porter.trouble}")
            never = absentees([*cards, *(card for card in porter.departed if card.room == own.room)], sides)
            news = (
                f"{never} never joined {self.address}" if never else f"{absent} joined {self.address}, but left again"
            )
            if porter.refused:
                news += f"; a process at {porter.refused} was refused for its token, so perhaps {REMEDY}"
            if not patience.lasts():
                raise PeerError(f"{news} (waited {patience.seconds:g} s)")
            # A guest's patience may end first, and then it too can say whom it waited for.
            if time.monotonic() >= next_news:
                next_news = time.monotonic() + NEWS_SECONDS
                porter.tell(porter.rooms() if own.room == CREW else [own.room], news)
            # A look at a large room takes a while, in which the porter can let nobody in.
            porter.desk.wait(min(POLL_SECONDS, 0.002 * len(cards)))
