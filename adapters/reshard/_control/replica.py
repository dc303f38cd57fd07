"""One engine's transitions, on the rank that drives it. The Coordinator's module draws them."""

import time
from contextlib import suppress

from reshard import Audit, InputError, SystemError
from reshard._control.client import INCOMPLETE, EngineClient, EngineStatus
from reshard._engines import WeightState
from reshard._engines.protocol import Step, WorkerConfig, WorkerReply, WorkerRequest, first_failure


class Replica:
    """What it knows of the weights lasts for one update. The next asks the engine again."""

    def __init__(self, number: int, client: EngineClient) -> None:
        self.number, self.client = number, client
        self.config: WorkerConfig | None = None  # Of the connection that its workers are to have.
        self.needs_connection = False  # It is new, restarted, or updated by another.
        self._label: str | None = None  # The engine's weight version, as we last saw or set it.
        self._paused_since: float | None = None  # While this update has it paused.
        self._reset(EngineStatus("", WeightState.VALID, is_serving=False))

    def __str__(self) -> str:
        return str(self.client)

    @property
    def is_incomplete(self) -> bool:
        return self.weights is WeightState.INCOMPLETE

    @property
    def had_weights(self) -> bool:
        """Whether they were whole when this update began."""
        return self.status.weights is WeightState.VALID and self.status.version != INCOMPLETE

    @property
    def version(self) -> str:
        """That of its weights, whatever its label says during a pause."""
        return INCOMPLETE if self.is_incomplete else self._version

    def refresh(self) -> EngineStatus:
        self._reset(self.status._replace(weights=WeightState.VALID, is_serving=False))  # If it does not answer.
        self._reset(status := self.client.status(self._label))
        self.needs_connection |= status.version != self._label or status.has_lost_connection
        self._label = status.version
        if status.version == INCOMPLETE:
            self.weights = WeightState.INCOMPLETE
        return status

    def pause(self) -> None:
        """Also wakes the weights. The engine is labelled incomplete from here on, in case this process is killed."""
        if self._paused_since is None:
            start = time.perf_counter()
            self.client.pause()
            self._paused_since, self._is_serving = start, False
            self._set_label(INCOMPLETE)
            before, self.weights = self.weights, WeightState.INCOMPLETE
            if self.client.wake_weights():
                self.weights = before

    def call_workers(self, step: Step, version: int = 0) -> list[WorkerReply]:
        """Raises what any worker raised."""
        before = self.weights
        request = WorkerRequest(step, self.config, version, forget=self.is_incomplete)
        if step in ("receive", "swap"):
            self.weights = WeightState.INCOMPLETE  # Until their replies say that they wrote nothing.
        replies = self.client.call_workers(request, is_serving=self._is_serving)
        self.warnings += [warning for reply in replies for warning in reply.warnings]
        if any(reply.has_written for reply in replies):
            self.weights = WeightState.INCOMPLETE
        elif first_failure(replies):
            self.weights = before
        if failure := first_failure(replies):
            raise failure._replace(message=f"{self}: " * (step == "audit") + failure.message).error()
        return replies

    def commit(self, version: int) -> None:
        """Follows the writing of the weights."""
        self.weights = WeightState.INCOMPLETE
        self.client.post_process()
        self.client.flush()
        self._set_label(str(version))
        self.weights, self._version = WeightState.VALID, str(version)
        self._note_pause()

    def resume(self, *, audits: bool = False) -> None:
        if self.is_incomplete:
            raise InputError(f"{self} must stay paused, as its weights are incomplete")
        self.client.wake_cache()
        if audits:
            self.audit()
        self.client.resume()
        self._note_pause()
        self._paused_since, self._is_serving = None, True

    def audit(self) -> list[Audit]:
        """Returns each worker's."""
        if self.needs_connection or self.is_incomplete:
            raise InputError(f"{self} does not have our last update to audit")
        try:
            replies = self.call_workers("audit")
            if self.is_incomplete:
                raise SystemError(f"{self} was in the middle of another update")
        except SystemError:
            self.weights = WeightState.INCOMPLETE
            raise
        return [reply.audit for reply in replies if reply.audit]

    def recover(self, resume: bool) -> str:
        """After a failure, resumes the engine if it can serve as before. Returns what the user must know."""
        was_paused, self._paused_since = self._paused_since is not None, None
        state = "is left paused, and its weights are incomplete until an update succeeds"
        try:
            if not self.client.abort(was_paused=was_paused):
                self.weights = WeightState.INCOMPLETE
            if self.is_incomplete and self._is_serving:
                self.client.pause()
        except Exception:
            self.weights, state = WeightState.INCOMPLETE, "could not be paused, and must not serve"
        if self.is_incomplete:
            with suppress(Exception):  # If it was paused for an update, it has that label already.
                self._set_label(INCOMPLETE)
            return f"; {self} {state}"
        if not was_paused:
            return ""
        try:
            self._set_label(self._version)
            if not (resume and self.status.is_serving):
                return f"; {self} has whole weights, and is left paused"
            self.resume()
        except Exception:
            return f"; {self} has whole weights, but may be left paused"
        return ""

    def _reset(self, status: EngineStatus) -> None:
        self.status = status  # As it was when this update began.
        self.weights, self._version, self._is_serving = status.weights, status.version, status.is_serving
        self.warnings: list[str] = []  # What its workers have told in this update, for the trainer's log.
        self.paused_seconds = 0.0
        self._paused_since = None

    def _set_label(self, label: str) -> None:
        self.client.set_version(label)
        self._label = label

    def _note_pause(self) -> None:
        if self._paused_since is not None:
            self.paused_seconds = time.perf_counter() - self._paused_since
