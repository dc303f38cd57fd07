import contextlib
import time
from abc import ABC, abstractmethod

from reshard._engines import WorkerConfig
from reshard._errors import InputError
from reshard._options import Options
from reshard._report import Audit

INCOMPLETE = "incomplete"  # The weight version of an engine that must not serve.


class Replica(ABC):
    """Keeps the order that an engine needs: pause, wake the weights, write, post-process, flush, version, resume."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.intact = True  # False from the first write until the update is complete. Then it must not serve.
        self.has_weights = True  # False if they are also merely dummies, or were dropped in sleep.
        self.has_changed = False  # It is new, restarted or updated by another, and so needs a new connection.
        self.is_local = False  # All its ranks are on this host.
        self.is_in_process = False  # One of its ranks is in this process, and can get its bytes by direct copies.
        self.was_serving = True  # When this update began.
        self.paused_seconds = 0.0  # In this update.
        self.warnings: list[str] = []  # What its ranks have told in this update, for the trainer's log.
        self._version: str | None = None  # As we last saw or set it.
        self._whole_version: str | None = None  # What it has while it is intact, and labelled incomplete.
        self._paused_since: float | None = None

    def refresh(self) -> None:
        """Begins every dealing with the engine."""
        self._paused_since, self.paused_seconds, self.warnings = None, 0.0, []
        version = self._served_version()
        changed, self._version = version != self._version, version
        self.intact = (self.intact or changed) and version != INCOMPLETE
        self.has_changed |= changed
        self._look(changed)

    @property
    def must_forget(self) -> bool:
        """Whether to tell its ranks, before a write, that their weights are lost.

        They alone know whether `only` leaves out any that they hold, but may not know of a sleep or of a failure.
        """
        return self.options.only is not None and not self.intact

    @property
    def held_version(self) -> str | None:
        """That of its weights, whatever its label says during a pause."""
        if not self.intact:
            return INCOMPLETE
        return self._version if self._paused_since is None else self._whole_version

    def needs_this_thread(self) -> bool:
        """Whether the engine cannot answer while the calling thread waits."""
        return False

    def check_subset(self) -> None:
        """For a write that none of our sinks sees in the engine, so that any `only` must be taken for partial."""
        if self.options.only is not None and not self.has_weights:
            raise InputError(
                f"{self} has no version, as it slept, started with dummy weights or was left incomplete: it needs the "
                "whole model, and not only some tensors"
            )

    def pause(self) -> None:
        """Also wakes the weights. The engine is labelled incomplete from here on, in case this process is killed."""
        if self._paused_since is None:
            start = time.perf_counter()
            self._pause()
            self._paused_since, self._whole_version = start, self._version
            self._set_version(INCOMPLETE)
            self._wake_weights()

    def finish(self, version: int, resume: bool) -> None:
        """Follows the writing of the weights."""
        self.intact = False
        self._settle(resume)
        self._set_version(str(version))
        self._whole_version = str(version)
        self.intact = self.has_weights = True
        if resume:
            self._resume()
        self._stop_clock()

    def wake_up(self) -> None:
        self.refresh()
        if not self.intact:
            raise InputError(f"{self} must stay paused, as its weights are incomplete")
        self._resume()

    def withdraw(self) -> None:
        """Stops an engine that may be serving, as its weights are not what they should be. `recover` follows."""
        self.intact = False
        with contextlib.suppress(Exception):
            self.pause()

    def recover(self, resume: bool) -> str:
        """After a failure, resumes the engine if it can serve as before. Returns what the user must know."""
        is_paused, self._paused_since = self._paused_since is not None, None
        try:
            if is_paused:
                self._abandon()
                if self.intact:
                    self._set_version(str(self._whole_version))
            if not self.intact:
                self._set_version(INCOMPLETE)
            elif not is_paused:
                return ""
            elif resume and self.was_serving:
                self._resume()
                return ""
            else:
                return f"; {self} has whole weights, and is left paused"
        except Exception:
            if self.intact:
                return f"; {self} has whole weights, but may be left paused"
        return f"; {self} is left paused, and its weights are incomplete until an update succeeds"

    @abstractmethod
    def receive(self, settings: WorkerConfig) -> None:
        """Has every rank take an update from the Sender. Raises what any of them raised."""

    @abstractmethod
    def listen(self, settings: WorkerConfig) -> None:
        """Has every rank connect, and stage each update that comes from then on. An engine that served goes on."""

    @abstractmethod
    def swap(self, settings: WorkerConfig, version: int) -> None: ...

    @abstractmethod
    def audit(self, settings: WorkerConfig) -> list[Audit]:
        """Of each rank."""

    @abstractmethod
    def disconnect(self) -> None:
        """Never raises."""

    def _set_version(self, version: str) -> None:
        self._serve_version(version)
        self._version = version

    def _stop_clock(self) -> None:
        if self._paused_since is not None:
            self.paused_seconds += time.perf_counter() - self._paused_since
        self._paused_since = None

    @abstractmethod
    def _served_version(self) -> str: ...

    @abstractmethod
    def _serve_version(self, version: str) -> None: ...

    @abstractmethod
    def _look(self, changed: bool) -> None:
        """Brings the attributes up to date."""

    @abstractmethod
    def _pause(self) -> None: ...

    @abstractmethod
    def _settle(self, resume: bool) -> None:
        """Post-processes, and flushes the caches."""

    @abstractmethod
    def _resume(self) -> None: ...

    def _wake_weights(self) -> None:  # noqa: B027
        """Unless `_pause` has."""

    def _abandon(self) -> None:  # noqa: B027
        """After a failure, closes what the update has opened in the engine."""
