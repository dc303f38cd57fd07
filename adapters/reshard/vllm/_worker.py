"""The hook by which vLLM's workers take requests. The trainer imports this too, and need not have vLLM."""

from functools import cached_property, partial

from reshard._engines import EngineWorker, WeightState, WorkerConfig, WorkerReply, WorkerRequest
from reshard._errors import Failure, InputError
from reshard.vllm._adapter import adapter_for

STEP = "_reshard_step"  # The method that takes an encoded WorkerRequest, and returns an encoded WorkerReply.


class WorkerExtension:
    """For vLLM's `worker_extension_cls`, alone or as a base of your own. `Updater` calls it."""

    def reshard_receive(
        self,
        address: str,
        replica: int = 0,
        level: int = 3,
        check: bool = False,
        timeout: float = WorkerConfig.timeout,
        world_size: int | None = None,
        token: str | None = None,
    ) -> int:
        """For a caller that pauses and flushes the engine itself: takes one update from the Sender at `address`, and
        returns its version. The connection is kept while the arguments stay the same."""
        return self._reshard_worker.receive(WorkerConfig(address, replica, level, check, timeout, world_size, token))

    def reshard_close(self) -> None:
        """Frees the connection and its memory."""
        self._reshard_worker.close()

    def _reshard_step(self, request: str) -> str:
        """It never raises: vLLM would leave the other workers' replies unread, and take them for the next call's."""
        try:
            return self._reshard_worker.handle(WorkerRequest.decode(request)).encode()
        except InputError as error:
            return WorkerReply(WeightState.INCOMPLETE, failure=Failure.of(error)).encode()

    @cached_property
    def _reshard_worker(self) -> EngineWorker:
        return EngineWorker(partial(adapter_for, self))
