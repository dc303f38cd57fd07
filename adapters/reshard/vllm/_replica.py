"""One vLLM engine, as the trainer rank that drives it sees it."""

import contextlib
import socket
from dataclasses import replace

from reshard import _control
from reshard._engines import WeightState, WorkerConfig, WorkerReply, WorkerRequest
from reshard._engines.protocol import WorkerStatus, first_failure
from reshard._errors import InputError, PeerError, SystemError
from reshard._options import Options
from reshard._report import Audit
from reshard.vllm._controls import Controls


class Replica(_control.Replica):
    def __init__(self, controls: Controls, requests: str, options: Options) -> None:
        super().__init__(options)
        self._controls, self._requests = controls, requests
        self.is_in_process = controls.is_in_process
        self._size = 0
        self._has_version = True  # If not, as in 0.24, its workers keep one for us.
        self._lends_memory = False
        self._hears_all = True  # A data-parallel server passes on only its first engine's replies.
        self._is_asleep = False
        self._connection = ""  # That which we last gave its workers.

    def __str__(self) -> str:
        return str(self._controls)

    def needs_this_thread(self) -> bool:
        return self._controls.needs_this_thread()

    def receive(self, settings: WorkerConfig) -> None:
        self._write(WorkerRequest("receive", self._sized(settings)))

    def listen(self, settings: WorkerConfig) -> None:
        if not self._hears_all:
            raise InputError(f"{self} is data-parallel, and would not tell if a swap failed: leave out `staged`")
        self._step(WorkerRequest("start_staging", self._sized(settings)))

    def swap(self, settings: WorkerConfig, version: int) -> None:
        self._write(WorkerRequest("swap", version=version))

    def audit(self, settings: WorkerConfig) -> list[Audit]:
        if self._is_asleep:
            raise InputError(f"{self} is asleep, so its weights cannot be read")
        if not self._hears_all:
            raise InputError(f"{self} is data-parallel, and would not tell what an audit found in all its engines")
        return [reply.audit for reply in self._step(WorkerRequest("audit"), prefix=f"{self}: ") if reply.audit]

    def disconnect(self) -> None:
        connection, self._connection = self._connection, ""
        with contextlib.suppress(Exception):  # An engine that is gone holds nothing.
            if connection:
                self._step(WorkerRequest("close", WorkerConfig("", connection=connection)))

    def _served_version(self) -> str:
        version = self._controls.version()
        self._has_version = version is not None
        return self._ask_workers()[1][0].label if version is None else version

    def _serve_version(self, version: str) -> None:
        if self._has_version:
            self._controls.set_version(version)
        else:
            self._step(WorkerRequest("set_label", label=version))

    def _look(self, changed: bool) -> None:
        if changed:
            self._size = self._controls.world_size()
        self.was_serving = not self._controls.is_sleeping()
        states, replies = self._ask_workers()
        self._lends_memory = all(reply.lends_memory for reply in replies)
        self.is_local = [reply.host for reply in replies] == [socket.gethostname()] * self._size
        self._hears_all = len(replies) == self._size
        self._is_asleep = not self.was_serving and any(reply.is_asleep for reply in replies)
        has_weights = states == {WeightState.VALID}
        # A trainer that was stopped part-way has not said so.
        self.intact &= WeightState.INCOMPLETE not in states and (self.was_serving or has_weights)
        self.has_weights = self.intact and has_weights
        self.has_changed |= any(self._connection not in ("", reply.connection) for reply in replies)

    def _pause(self) -> None:
        # Waking resumes an engine that has nothing else asleep, so it comes first, and only if it must.
        self._wake_weights()
        try:
            # Only a cache that is cleared can be lent. Releases that lend none would clear their multimodal cache too,
            # under the requests that are still to run.
            self._controls.pause(self._requests, clear_cache=self._lends_memory)
        except PeerError as error:
            raise PeerError(f"{error}; it has its old weights, and may yet pause") from error

    def _settle(self, resume: bool) -> None:
        if not self._controls.flush():
            raise SystemError(f"{self} could not flush its prefix cache, which is of the old weights")

    def _resume(self) -> None:
        # Only what sleeps is woken. vLLM warns otherwise, and 0.24 would map the weights anew, and so lose them.
        self._wake_weights()
        for tag in "scheduling", "kv_cache":
            self._controls.wake_up(tag)
            if not self._controls.is_sleeping():
                return
        raise SystemError(f"{self} still sleeps, although its weights and its KV cache were woken")

    def _wake_weights(self) -> None:
        if self._is_asleep:
            self._controls.wake_up("weights")
            self._is_asleep = False

    def _ask_workers(self) -> tuple[set[WeightState], list[WorkerStatus]]:
        """For the first steps that an engine is asked to take."""
        try:
            replies = self._step(WorkerRequest("status"))
            return {reply.weights for reply in replies}, [reply.status for reply in replies if reply.status]
        except (InputError, PeerError):
            raise
        except Exception as error:
            hint = 'was it started with worker_extension_cls="reshard.vllm.WorkerExtension"?'
            raise SystemError(f"{self} cannot connect: {error}; {hint}") from error

    def _sized(self, settings: WorkerConfig) -> WorkerConfig:
        self._connection = settings.connection
        return replace(settings, world_size=self._size)

    def _write(self, request: WorkerRequest) -> None:
        request = replace(request, forget=self.must_forget)
        was_intact, self.intact = self.intact, False
        replies = self._call_workers(request)
        if failure := first_failure(replies):
            self.intact = was_intact and not any(reply.has_written for reply in replies)
            raise failure.error()

    def _step(self, request: WorkerRequest, prefix: str = "") -> list[WorkerReply]:
        replies = self._call_workers(request)
        if failure := first_failure(replies):
            raise failure._replace(message=prefix + failure.message).error()
        return replies

    def _call_workers(self, request: WorkerRequest) -> list[WorkerReply]:
        replies = list(map(WorkerReply.decode, self._controls.call_workers(request.step, request.encode())))
        self.warnings += [warning for reply in replies for warning in reply.warnings]
        return replies
