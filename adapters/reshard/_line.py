import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from reshard._core import Session
from reshard._errors import Error, InputError, PeerError, SystemError
from reshard._meeting.cards import Card, Meeting
from reshard._meeting.venue import Venue
from reshard._meeting.wire import MalformedError
from reshard._patience import Patience

# All processes raise these together, and the connection stays as it was.
AGREED = (InputError, SystemError)


class Ending(NamedTuple):
    reason: str
    is_sudden: bool  # A process went without a word, as in a death.


class Line(ABC):
    """A session with the processes of one room. It is made when it is first needed, and anew after a PeerError."""

    def __init__(self, venue: Venue, timeout: float) -> None:
        self._venue = venue
        self._timeout = timeout
        self._interrupted = threading.Event()
        self._lock = threading.RLock()
        self._is_busy = False
        self._session: Session | None = None
        self._name = "this process"

    @property
    def is_connected(self) -> bool:
        return self._session is not None

    def ending(self) -> Ending | None:
        """Between calls: why another process has ended the session, if one has."""
        ending = self._session.ending() if self._session else None
        return Ending(*ending) if ending else None

    def interrupt(self) -> None:
        """From any thread. The call that is under way fails, or else the next does, unless the line is closed first."""
        self._interrupted.set()
        if session := self._session:
            session.interrupt()

    def close(self, reason: str | None = None) -> None:
        """From any thread, and even from a signal handler or a sink, in the midst of this thread's own call."""
        self.interrupt()
        with self._lock:
            if not self._is_busy:
                self.drop(reason or f"{self._name} has closed the connection")
                self._interrupted.clear()

    def drop(self, reason: str) -> None:
        """Between calls: ends the session, and tells the others why."""
        with self._lock:
            if self._session:
                self._session.close(reason.encode(errors="replace").decode())
            self._session = None
            self._on_drop()

    def reason_for(self, error: BaseException) -> str:
        return str(error) if isinstance(error, Error) else f"{self._name} left with {error!r}"

    @abstractmethod
    def _card(self) -> Card: ...

    def _join(self, session: Session, meeting: Meeting, ip: str) -> None:  # noqa: B027
        """The rest of connecting. `ip` is this host's on the way to the others."""

    def _on_drop(self) -> None:  # noqa: B027
        """Lets go of what `_join` made."""

    @contextmanager
    def _in_use(self) -> Iterator[Session]:
        with self._lock:
            if self._is_busy:
                raise InputError("an update cannot begin from within another")
            self._is_busy = True
            try:
                session = self._session or self._connect()
                with self._dropping_on_failure(AGREED):
                    yield session
            finally:
                self._is_busy = False

    def _connect(self) -> Session:
        with self._dropping_on_failure():
            meeting = self._venue.meet(self._card(), Patience(self._timeout, self._interrupted))
            roster = meeting.roster
            self._name = roster.names[meeting.process]
            # Trainer rank 0 reaches the engine by the way that the engine's last rank came.
            ip = meeting.wires[-1].socket.getsockname()[0] if meeting.wires else ""
            descriptors = [wire.socket.detach() for wire in meeting.wires]
            self._session = session = Session(meeting.process, roster.names, descriptors, roster.options["timeout"])
            if self._interrupted.is_set():
                session.interrupt()
            self._join(session, meeting, ip)
            return session

    @contextmanager
    def _dropping_on_failure(self, harmless: tuple[type[Error], ...] = ()) -> Iterator[None]:
        try:
            try:
                yield
            except MalformedError as error:
                raise PeerError(f"another rank broke the protocol: {error}") from error
        except harmless:
            raise
        except BaseException as error:
            self.drop(self.reason_for(error))
            self._interrupted.clear()
            raise
