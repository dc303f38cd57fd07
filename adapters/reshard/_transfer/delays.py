import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from reshard._report import Report


class Delays:
    """What one update spends before the try that succeeds, which is all that C++ times."""

    def __init__(self) -> None:
        self._connecting = 0.0
        self._first_try: float | None = None
        self._lost = 0.0

    @contextmanager
    def connecting(self) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            if self._first_try is None:
                self._connecting += time.perf_counter() - start

    def begin_try(self) -> None:
        now = time.perf_counter()
        self._first_try = self._first_try or now
        self._lost = now - self._first_try

    def added_to(self, report: Report) -> Report:
        """An engine that pauses at all has done so since the first try."""
        pause = report.pause and report.pause + self._lost
        return replace(report, connect=self._connecting + self._lost, pause=pause)
