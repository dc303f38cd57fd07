import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait

from reshard._errors import Error
from reshard._link import Link
from reshard._patience import Result, fulfil
from reshard._report import Report, combine


def start(action: Callable[[], Result], future: Future[Result]) -> None:
    # Not a daemon: a program's last update is seen through, even if nothing waits for it.
    threading.Thread(target=fulfil, args=(future, action), name="reshard").start()


def stop(links: Sequence[Link], futures: Sequence[Future[Result]]) -> None:
    for link in links:
        link.interrupt()
    wait(futures)
    for link in links:
        link.close()


def results(links: Sequence[Link], futures: Sequence[Future[Result]]) -> list[Result]:
    """Waits for the work of each link, and raises the first failure. Ctrl-C stops them all before it is raised."""
    try:
        for future in futures:
            if future.done() and not isinstance(ending := future.exception(), Exception | None):
                raise ending
        wait(futures)
    except BaseException:
        stop(links, futures)
        raise
    for replica, future in enumerate(futures):
        if isinstance(error := future.exception(), Error) and len(futures) > 1:
            raise type(error)(f"replica {replica}: {error}") from error
    return [future.result() for future in futures]


class Sending:
    """An update that is under way. Until `wait_released` or `result` returns, the weights must not change."""

    def __init__(self, links: Sequence[Link], futures: Sequence[Future[Report]], released: threading.Event) -> None:
        self._links = links
        self._futures = futures
        self._released = released
        self._collected = False

    def wait_released(self, timeout: float | None = None) -> bool:
        """Waits until the weights may change again, and returns whether they may. The update can still fail."""
        try:
            return self._released.wait(timeout)
        except BaseException:
            self._stop()
            raise

    def done(self) -> bool:
        return all(future.done() for future in self._futures)

    def result(self) -> Report:
        """Waits until every replica has committed, or raises what went wrong."""
        self._collected = True
        return combine(results(self._links, self._futures))

    def _finish(self) -> None:
        """Waits for the end. A failure that nobody has asked about must not be lost."""
        if not self._collected:
            self.result()
        wait(self._futures)

    def _stop(self) -> None:
        if not self.done():
            self._collected = True
            stop(self._links, self._futures)
