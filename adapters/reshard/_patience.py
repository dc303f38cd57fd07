import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

from reshard._cuda import for_new_thread
from reshard._errors import PeerError

Result = TypeVar("Result")

POLL_SECONDS = 0.02


def fulfil(future: Future[Result], action: Callable[[], Result]) -> None:
    try:
        future.set_result(action())
    except BaseException as error:
        future.set_exception(error)


def in_background(action: Callable[[], Result], *, daemon: bool) -> Future[Result]:
    future: Future[Result] = Future()
    threading.Thread(target=fulfil, args=(future, for_new_thread(action)), name="reshard", daemon=daemon).start()
    return future


class Patience:
    """How long a wait may go on. All waiting is done in Python, a moment at a time, so that Ctrl-C works."""

    def __init__(
        self, seconds: float, interrupted: threading.Event | None = None, watch: Callable[[], None] = lambda: None
    ) -> None:
        """`watch` is called again and again, and may end the wait by raising."""
        self._watch = watch
        self.seconds = seconds
        self._deadline = time.monotonic() + seconds
        self._interrupted = interrupted or threading.Event()

    @property
    def is_interrupted(self) -> bool:
        return self._interrupted.is_set()

    def lasts(self) -> bool:
        if self.is_interrupted:
            raise PeerError("this process was interrupted")
        self._watch()
        return time.monotonic() < self._deadline

    def until(self, done: Callable[[], object]) -> bool:
        while not done():
            if not self.lasts():
                return False
            time.sleep(POLL_SECONDS)
        return True

    def call(self, action: Callable[[], Result], watch: Callable[[], None]) -> Result | None:
        """For a call that is deaf to signals. If it takes too long, it is left behind, and the result is None.

        `watch` is called meanwhile, and may raise.
        """
        future = in_background(action, daemon=True)
        while not wait([future], POLL_SECONDS).done:
            watch()
            if not self.lasts():
                return None
        return future.result()
