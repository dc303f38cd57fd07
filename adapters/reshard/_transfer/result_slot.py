import threading
from concurrent.futures import Future

from reshard._errors import PeerError, SystemError
from reshard._report import Report


class ResultSlot:
    """Where a sender leaves its latest update for the receiver whose sink it drives."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._changed = threading.Condition()
        self._update: Future[Report] | None = None
        self._cancellations = 0
        self.is_awaited = False  # A collect() is waiting.
        self._sender: threading.Thread | None = None
        # An engine with a thread of its own may be generating, so its weights are written only while it waits for them.
        self.engine: threading.Thread | None = None

    def __bool__(self) -> bool:
        return self._update is not None

    def post(self, update: Future[Report]) -> None:
        with self._changed:
            self._update, self._sender = update, threading.current_thread()
            self._changed.notify_all()

    def close_with(self, reason: str) -> None:
        """Fails the next collect(), unless that has an update to return."""
        failure: Future[Report] = Future()
        failure.set_exception(PeerError(reason))
        with self._changed:
            if not self._update:
                self.post(failure)

    def collect(self) -> Future[Report] | None:
        with self._changed:
            cancellations, self.is_awaited = self._cancellations, True
            self._changed.wait_for(lambda: self._update or self._cancellations > cancellations, self._timeout)
            self.is_awaited = False
            if self._cancellations > cancellations:
                raise PeerError("this process was interrupted")
            update, self._update = self._update, None
            self._changed.notify_all()
            return update

    def cancel_wait(self) -> None:
        """Ends a collect() that waits."""
        with self._changed:
            self._cancellations += 1
            self._changed.notify_all()

    def await_permission(self) -> None:
        if self.engine not in (None, self._sender):
            self.await_collection()

    def await_collection(self) -> None:
        with self._changed:
            if not self._changed.wait_for(lambda: not self._update, self._timeout):
                raise SystemError(f"the engine's thread did not call receive() within {self._timeout:g} s")
