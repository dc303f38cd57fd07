import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from reshard import InputError
from reshard._control.coordinator import Coordinator
from reshard._control.sender_transfer import SenderTransfer
from reshard._control.transfer import Transfer
from reshard._report import Audit, EngineReport
from reshard._utils.arguments import whole_number

Self = TypeVar("Self", bound="Updater")


def listed(engines: object) -> list[Any]:
    return [] if engines is None else list(engines) if isinstance(engines, list | tuple) else [engines]


def version_of(version: Any) -> int:
    return whole_number("version", version, -(1 << 63), (1 << 63) - 1)


def run_update(coordinator: Coordinator, transfer: Transfer, version: int, resume: bool) -> EngineReport | None:
    """All the phases of an update, in one call."""
    version = version_of(version)
    coordinator.begin(resume=resume)
    report = coordinator.write(version, transfer)
    coordinator.end(f"now have version {version}")
    return report


class Updater:
    """The methods that the Updaters of all engines have."""

    def __init__(self, coordinator: Coordinator, transfer: SenderTransfer) -> None:
        self._coordinator, self._transfer = coordinator, transfer
        self._caller: threading.Thread | None = None  # Of the update or the audit that is under way.
        self._is_closing = False

    def update(self, version: int, *, resume: bool = True) -> EngineReport:
        """Pauses the engines and wakes their weights, writes, flushes their caches, sets `version`, and resumes.

        Without `resume` they stay paused, and their KV caches asleep, until `wake_up`. If one fails, the others are
        still updated. The error is then raised on every rank, and names any engine that is left paused.
        """
        with self._deferring_close():
            report = run_update(self._coordinator, self._transfer, version, resume)
        assert report is not None
        return report

    def audit(self) -> Audit:
        """Has every rank of every engine read its weights again. Unless they are what the last update wrote, that
        engine is paused as incomplete, and SystemError is raised with its name and those of the rank and the tensor."""
        if self._transfer.level < 3:
            raise InputError("an audit needs sharded updates (level=3), as the engine keeps no whole tensors")
        if self._transfer.sender is None:
            raise InputError("there is nothing to audit: no update has succeeded since the last failure or close()")
        with self._deferring_close():
            self._coordinator.begin()
            audits = self._coordinator.audit()
            self._coordinator.end("passed the audit")
        if len(versions := sorted({one.version for one in audits})) > 1:
            raise InputError(f"the engines have passed the audit, but at different versions: {versions}")
        skipped = dict.fromkeys(name for one in audits for name in one.skipped)
        return Audit(version=versions[0], bytes=sum(one.bytes for one in audits), skipped=tuple(skipped))

    def wake_up(self) -> None:
        """Follows an update that did not resume, once the trainer has made room for the KV caches."""
        self._coordinator.begin()
        self._coordinator.resume()
        self._coordinator.end("are serving")

    def close(self) -> None:
        """Frees the connection and its memory. A later update connects anew."""
        if self._caller is threading.current_thread():  # This is a signal handler. That call ends first, or unwinds.
            self._is_closing = True
        else:
            self._transfer.close()

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @contextmanager
    def _deferring_close(self) -> Iterator[None]:
        self._caller, self._is_closing = threading.current_thread(), False
        try:
            yield
        finally:
            self._caller = None
            if self._is_closing:
                self.close()
