"""Waits that end at a deadline or an interruption, and the threads that run beside them."""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import partial
from typing import ClassVar, TypeVar

from reshard._errors import PeerError, SystemError
from reshard._utils.cuda import for_new_thread

Result = TypeVar("Result")

POLL_SECONDS = 0.02


def fulfil(future: Future[Result], action: Callable[[], Result]) -> None:
    try:
        future.set_result(action())
    except BaseException as error:
        future.set_exception(error)


def start_thread(action: Callable[[], object], name: str, *, daemon: bool) -> threading.Thread:
    thread = threading.Thread(target=action, name=name, daemon=daemon)
    try:
        thread.start()
    except RuntimeError as error:
        raise SystemError(f"{error}: this process is exiting, or at its limit of threads or memory") from error
    return thread


def in_background(action: Callable[[], Result], *, daemon: bool) -> Future[Result]:
    future: Future[Result] = Future()
    start_thread(partial(fulfil, future, for_new_thread(action)), "reshard", daemon=daemon)
    return future


class Deadline:
    """How long a wait may go on. All waiting is done in Python, a moment at a time, so that Ctrl-C works."""

    exiting_thread: ClassVar[threading.Thread | None] = None  # The one that runs the handlers of atexit.

    def __init__(
        self, seconds: float, interrupted: threading.Event | None = None, watch: Callable[[], None] = lambda: None
    ) -> None:
        """`watch` is called again and again, and may end the wait by raising."""
        self._watch = watch
        self.seconds = seconds
        self._end = time.monotonic() + seconds
        self._interrupted = interrupted or threading.Event()

    @classmethod
    def is_exiting(cls) -> bool:
        """Whether another thread is ending the process."""
        return cls.exiting_thread not in (None, threading.current_thread())

    @property
    def is_interrupted(self) -> bool:
        return self._interrupted.is_set() or self.is_exiting()

    @property
    def seconds_left(self) -> float:
        return max(self._end - time.monotonic(), 0)

    def at_most(self, seconds: float) -> "Deadline":
        """Returns the deadline of one try among several, which begins now."""
        return Deadline(min(self.seconds, seconds), self._interrupted, self._watch)

    def has_time(self) -> bool:
        if self.is_interrupted:
            raise PeerError("this process was interrupted")
        self._watch()
        return time.monotonic() < self._end

    def tries(self, pause: float = POLL_SECONDS, longest: float = POLL_SECONDS) -> Iterator[None]:
        """Yields at once, and again after each pause until the time is up. The pause doubles, up to `longest`."""
        yield
        while self.has_time():
            time.sleep(pause)
            pause = min(2 * pause, longest)
            yield

    def until(self, done: Callable[[], object]) -> bool:
        return any(done() for _ in self.tries())
