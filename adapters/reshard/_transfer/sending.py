import logging
import threading
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import partial

from reshard._errors import InputError, SystemError
from reshard._report import Report
from reshard._transfer.membership import Replicas
from reshard._transfer.memory.writes import awaiting_release
from reshard._utils.deadline import fulfil, in_background
from reshard._utils.lifetime import Lifetime


class Sending:
    """An update that is under way. Until `wait_released` or `result` returns, the weights must not change."""

    def __init__(self, links: Replicas, lifetime: Lifetime, version: int, released: threading.Event) -> None:
        self._links = links
        self._lifetime = lifetime
        self._version = version
        self._released = released
        self._future: Future[Report] = Future()
        self._outcomes: dict[int, Future[Report]] = {}
        self._collected = False

    def wait_released(self, timeout: float | None = None) -> bool:
        """Waits until the weights may change again, and returns whether they may. The update can still fail."""
        self._lifetime.check()
        try:
            with awaiting_release():
                return self._released.wait(timeout)
        except BaseException:
            self.cancel()
            raise

    def done(self) -> bool:
        """Whether the update has ended, well or not, so that `result` will not wait."""
        return self._future.done()

    def result(self) -> Report:
        """Waits until every replica has committed, or raises what went wrong."""
        self._lifetime.check()
        self._collected = True
        try:
            with awaiting_release():
                wait([self._future])
        except BaseException:
            self.cancel()
            raise
        return self._future.result()

    def _future_of(self, replica: int) -> Future[Report]:
        return self._outcomes.setdefault(replica, Future())

    def result_of(self, replica: int) -> Report:
        """From any thread: waits for one replica alone. Whoever calls this answers for the failures."""
        self._collected = True
        future = self._future_of(replica)
        wait([future, self._future], return_when=FIRST_COMPLETED)
        if not future.done():
            self._future.result()
            raise InputError(f"replica {replica} had no part in the update")
        return future.result()

    def _start(self, send: Callable[[], Report], blocking: bool) -> None:
        if blocking:
            fulfil(self._future, send)
            return
        try:
            # Not a daemon: a program's last update is seen through, even if nothing waits for it.
            in_background(partial(fulfil, self._future, partial(self._send_aloud, send)), daemon=False)
        except SystemError as error:
            self._collected = True
            for future in self._future, *self._outcomes.values():
                future.set_exception(error)
            raise

    def _send_aloud(self, send: Callable[[], Report]) -> Report:
        """The program may end before it asks how the update went."""
        try:
            with self._lifetime.call(self._links.interrupt):
                return send()
        except Exception as error:
            if not self._collected:
                logging.getLogger("reshard").error("reshard failed to send version %d: %s", self._version, error)
            raise

    def _finish(self) -> None:
        """Waits for the end. A failure that nobody has asked about must not be lost."""
        if not self._collected:
            self.result()
        wait([self._future])

    def cancel(self) -> None:
        """Fails what is left of the update, and waits for its end. The next update connects anew."""
        if not self.done():
            self._collected = True
            self._links.interrupt()
            wait([self._future])
            self._links.close()
