"""vLLM's EngineClient. _server and _llm have its calls for each place where an engine can live."""

import contextlib
import socket
from abc import abstractmethod
from dataclasses import replace

from reshard import InputError, PeerError, SystemError
from reshard._control import EngineClient, EngineStatus
from reshard._engines import WeightState
from reshard._engines.protocol import WorkerConfig, WorkerReply, WorkerRequest, first_failure

_MOST_PHASES = 8  # Of connecting and updating. Each may take the whole timeout.


class VllmClient(EngineClient):
    _is_in_process = False  # Its worker is in this process.

    def __init__(self, name: str, requests: str, timeout: float) -> None:
        self._name, self._requests, self._timeout = name, requests, timeout
        self._size = 0
        self._has_version = True  # If not, as in 0.24, its workers keep one for us.
        self._lends_memory = False
        self._hears_all = True  # A data-parallel server passes on only its first engine's replies.
        self._is_asleep = False
        self._config: WorkerConfig | None = None  # That which we last gave its workers.

    def __str__(self) -> str:
        return self._name

    def status(self, last_version: str | None) -> EngineStatus:
        version, is_serving, replies = self._ask_status()
        workers = [reply.status for reply in replies if reply.status]
        self._has_version = version is not None
        version = workers[0].label if version is None else version
        if version != last_version or not self._size:
            self._size = self._get_world_size()
        self._lends_memory = all(worker.lends_memory for worker in workers)
        self._hears_all = len(workers) == self._size
        self._is_asleep = not is_serving and any(worker.is_asleep for worker in workers)
        states = {reply.weights for reply in replies} - {WeightState.VALID}
        # Dummy weights that it is serving may go on being served. Those that it has dropped in sleep may not.
        is_incomplete = WeightState.INCOMPLETE in states or (states and not is_serving)
        config = self._config
        return EngineStatus(
            version,
            WeightState.INCOMPLETE if is_incomplete else WeightState.ABSENT if states else WeightState.VALID,
            is_serving,
            is_local=[worker.host for worker in workers] == [socket.gethostname()] * self._size,
            is_in_process=self._is_in_process,
            has_lost_connection=config is not None and any(one.connection != config.connection for one in workers),
            unsupported_reason=next(filter(None, (worker.unsupported_reason for worker in workers)), None),
        )

    def pause(self) -> None:
        self.wake_weights()  # Waking resumes an engine that has nothing else asleep, so it comes first.
        try:
            # Only a cache that is cleared can be lent. Releases that lend none would clear their multimodal cache too,
            # under the requests that are still to run.
            self._pause(self._requests, clear_cache=self._lends_memory)
        except PeerError as error:
            raise PeerError(f"{error}; it has its old weights, and may yet pause") from error

    def wake_weights(self) -> bool:
        # Only what sleeps is woken. vLLM warns otherwise, and 0.24 would map the weights anew, and so lose them.
        if self._is_asleep:
            self._wake_up("weights")
            self._is_asleep = False
        return True  # If they were dropped, the status has said so.

    def call_workers(self, request: WorkerRequest, *, is_serving: bool) -> list[WorkerReply]:
        if request.step == "start_staging" and not self._hears_all:
            raise InputError(f"{self} is data-parallel, and would not tell if a swap failed: leave out `staged`")
        if request.step == "audit" and not self._hears_all:
            raise InputError(f"{self} is data-parallel, and would not tell what an audit found in all its engines")
        if request.step == "audit" and self._is_asleep:
            raise InputError(f"{self} is asleep, so its weights cannot be read")
        if request.step in ("receive", "swap"):
            self._is_asleep = False  # An RL framework may have woken it by its own means.
        if request.step in ("receive", "start_staging") and request.config:
            self._config = replace(request.config, world_size=self._size)
            return self._call(replace(request, config=self._config), _MOST_PHASES * self._timeout)
        return self._call(request, self._timeout)

    def flush(self) -> None:
        if not self._reset_caches():
            raise SystemError(f"{self} could not flush its prefix cache, which is of the old weights")

    def set_version(self, version: str) -> None:
        if self._has_version:
            self._update_version(version)
        else:
            _unless_failed(self._call(WorkerRequest("set_label", label=version), self._timeout))

    def resume(self) -> None:
        self.wake_weights()
        for tag in "scheduling", "kv_cache":
            self._wake_up(tag)
            if not self._is_sleeping():
                return
        raise SystemError(f"{self} still sleeps, although its weights and its KV cache were woken")

    def disconnect(self) -> None:
        config, self._config = self._config, None
        with contextlib.suppress(Exception):  # An engine that is gone holds nothing.
            if config:
                self._call(WorkerRequest("close", config), self._timeout)

    def _ask_status(self) -> tuple[str | None, bool, list[WorkerReply]]:
        try:
            version, is_sleeping, texts = self._get_status(WorkerRequest("status"))
            return version, not is_sleeping, _unless_failed(list(map(WorkerReply.decode, texts)))
        except (InputError, PeerError):
            raise
        except Exception as error:
            hint = 'was it started with worker_extension_cls="reshard.vllm.WorkerExtension"?'
            raise SystemError(f"{self} cannot connect: {error}; {hint}") from error

    def _call(self, request: WorkerRequest, seconds: float) -> list[WorkerReply]:
        return list(map(WorkerReply.decode, self._collective_rpc(request, seconds)))

    # vLLM's own calls.

    @abstractmethod
    def _get_status(self, request: WorkerRequest) -> tuple[str | None, bool, list[str]]:
        """The weight version, if the release has one, `_is_sleeping`, and the workers' replies to `request`."""

    @abstractmethod
    def _collective_rpc(self, request: WorkerRequest, seconds: float) -> list[str]: ...

    @abstractmethod
    def _get_world_size(self) -> int:
        """The number of workers that these calls reach."""

    @abstractmethod
    def _is_sleeping(self) -> bool:
        """True if it is merely paused, too."""

    @abstractmethod
    def _wake_up(self, tag: str) -> None:
        """Wakes "weights", "kv_cache" or just "scheduling". The engine resumes as soon as no memory sleeps."""

    @abstractmethod
    def _pause(self, mode: str, clear_cache: bool) -> None: ...

    @abstractmethod
    def _reset_caches(self) -> bool:
        """Empties the encoder cache and the prefix cache. Returns whether it could."""

    @abstractmethod
    def _update_version(self, version: str) -> None: ...


def _unless_failed(replies: list[WorkerReply]) -> list[WorkerReply]:
    if failure := first_failure(replies):
        raise failure.error()
    return replies
