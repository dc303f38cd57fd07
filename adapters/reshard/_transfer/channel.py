"""A session of control messages among the processes of one group."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from reshard._core import Session
from reshard._errors import Error, InputError, PeerError, SystemError
from reshard._rendezvous.bootstrap import Rendezvous
from reshard._rendezvous.messages import JoinRequest, JoinResult
from reshard._rendezvous.wire import MalformedError
from reshard._utils.deadline import Deadline

# All processes raise these together, and the connection stays as it was.
AGREED = (InputError, SystemError)


class Ending(NamedTuple):
    reason: str
    is_sudden: bool  # A process went without a word, as in a death.


class ControlChannel(ABC):
    """It joins its group when it is first used, and anew after a PeerError."""

    def __init__(self, rendezvous: Rendezvous, timeout: float) -> None:
        self._rendezvous = rendezvous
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
        """Returns why another process has ended the session, if one has. It is for between calls."""
        with self._lock:
            ending = self._session.ending() if self._session else None
        return Ending(*ending) if ending else None

    def check(self) -> None:
        """Raises if the session has ended or been interrupted."""
        if self._interrupted.is_set():
            raise PeerError(f"{self._name} was interrupted")
        if ending := self.ending():
            raise PeerError(ending.reason)

    def interrupt(self) -> None:
        """Any thread may call it. The call under way fails, or else the next does, unless `close` comes first."""
        self._interrupted.set()
        if session := self._session:
            session.interrupt()

    def close(self, reason: str | None = None) -> None:
        """Any thread may call it, and so may a signal handler or a sink, in the midst of this thread's own call."""
        self.interrupt()
        with self._lock:
            if not self._is_busy:
                self.drop(reason or f"{self._name} has closed the connection")
                self._interrupted.clear()

    def drop(self, reason: str) -> None:
        """Ends the session between calls, and tells the others why."""
        with self._lock:
            if self._session:
                self._session.close(reason.encode(errors="replace").decode())
            self._session = None
            self._on_drop()

    def reason_for(self, error: BaseException) -> str:
        return str(error) if isinstance(error, Error) else f"{self._name} left with {error!r}"

    @abstractmethod
    def _request(self) -> JoinRequest: ...

    def _join(self, deadline: Deadline) -> JoinResult:
        return self._rendezvous.join(self._request(), deadline)

    def _on_join(self, session: Session, joined: JoinResult) -> None:  # noqa: B027
        """Does the rest of opening."""

    def _on_drop(self) -> None:  # noqa: B027
        """Lets go of what `_on_join` made."""

    @contextmanager
    def _in_use(self, watch: Callable[[], None] = lambda: None) -> Iterator[Session]:
        """`watch` is called while it waits for others to come, and may raise."""
        with self._lock:
            if self._is_busy:
                raise InputError("an update cannot begin from within another")
            self._is_busy = True
            try:
                session = self._session or self._open(Deadline(self._timeout, self._interrupted, watch))
                with self._dropping_on_failure(AGREED):
                    yield session
            finally:
                self._is_busy = False

    def _open(self, deadline: Deadline) -> Session:
        with self._dropping_on_failure():
            joined = self._join(deadline)
            self._name = joined.names[joined.process]
            descriptors = [wire.socket.detach() for wire in joined.wires]
            timeout = joined.membership.options["timeout"]
            self._session = session = Session(joined.process, joined.names, descriptors, timeout)
            if self._interrupted.is_set():
                session.interrupt()
            self._on_join(session, joined)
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
