"""Keeps a Sender or a Receiver to the process that made it, and ends its calls before the interpreter ends.

Python ends a daemon thread wherever it is. Within PyTorch's C++ that aborts the process, and our own threads would go
on copying to memory that is being freed.
"""

import atexit
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from itertools import chain

from reshard._errors import InputError, PeerError
from reshard._utils.deadline import Deadline

# For a call to end, once it is interrupted. It takes longer only if a source or a sink hangs.
EXIT_SECONDS = 5.0
# For the process to end. Were the thread to raise first, it would print a traceback, or call again.
PARKED_SECONDS = 10.0

Interrupt = Callable[[], None]

_calls: dict[threading.Thread, list[tuple[Interrupt, ...]]] = {}


class Lifetime:
    def __init__(self, name: str) -> None:
        self._name = name
        self._process = os.getpid()

    @property
    def is_inherited(self) -> bool:
        return os.getpid() != self._process

    def check(self) -> None:
        if self.is_inherited:
            raise InputError(
                f"this {self._name} belongs to the process {self._process}, from which this one was forked; "
                "make a new one here"
            )

    def call(self, *interrupts: Interrupt) -> AbstractContextManager[None]:
        self.check()
        return ending_before_exit(*interrupts)


@contextmanager
def ending_before_exit(*interrupts: Interrupt) -> Iterator[None]:
    """At exit every `Deadline` ends, and `interrupts` end any other wait. They are called again and again."""
    thread = threading.current_thread()
    nested = _calls.setdefault(thread, [])
    nested.append(interrupts)
    try:
        if Deadline.is_exiting():
            raise PeerError("this process is exiting")
        yield
    finally:
        nested.pop()
        if not nested:
            _calls.pop(thread, None)
            if Deadline.is_exiting():
                time.sleep(PARKED_SECONDS)


def _interrupt_calls() -> bool:
    """Returns whether all have ended."""
    calls = [call for nested in _calls.copy().values() for call in nested.copy()]
    for interrupt in chain(*calls):
        interrupt()
    return not calls


@atexit.register
def _end_calls() -> None:
    Deadline.exiting_thread = threading.current_thread()
    Deadline(EXIT_SECONDS).until(_interrupt_calls)


os.register_at_fork(after_in_child=_calls.clear)
