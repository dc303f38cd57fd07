import json
import socket
from typing import Any

from reshard._errors import InputError
from reshard._trainer_ranks import Failure
from reshard.vllm._rank import Rank, Settings


class WorkerExtension:
    """For vLLM's `worker_extension_cls`, alone or as a base of your own. `Updater` calls it."""

    _reshard_rank: Rank | None = None

    def reshard_receive(
        self,
        address: str,
        replica: int = 0,
        level: int = 3,
        check: bool = False,
        timeout: float = Settings.timeout,
        world_size: int | None = None,
    ) -> int:
        """For a caller that pauses and flushes the engine itself: takes one update from the Sender at `address`, and
        returns its version. The connection is kept while the arguments stay the same."""
        settings = Settings(address, replica, level, check, timeout, world_size)
        if self._reshard_rank is None or self._reshard_rank.settings != settings:
            self._reshard_connect(settings)
        return self._reshard_update()

    def reshard_close(self) -> None:
        if self._reshard_rank is not None:
            self._reshard_rank.close()
        self._reshard_rank = None

    def reshard_step(self, step: str, settings: str = "") -> dict[str, Any]:
        """For `Updater`. It never raises: after an exception, vLLM leaves the other workers' replies unread, and would
        take them for the replies to its next call."""
        failure, rank = None, self._reshard_rank
        try:
            if step == "connect":
                self._reshard_connect(Settings(**json.loads(settings)))
            elif step == "receive":
                self._reshard_update()
            else:
                self.reshard_close()
        except Exception as error:
            failure = list(Failure.of(error))
        return {"failure": failure, "intact": rank is None or rank.sink.intact, "host": socket.gethostname()}

    def _reshard_connect(self: Any, settings: Settings) -> None:
        self.reshard_close()
        self._reshard_rank = Rank(self.model_runner.get_model(), self.vllm_config, self.device, settings)

    def _reshard_update(self: Any) -> int:
        if self._reshard_rank is None:
            raise InputError("this vLLM worker is not connected; was it started anew?")
        version: int = self._reshard_rank.receive().version
        try:
            self.model_runner.on_target_weights_replaced()
        except BaseException:
            self._reshard_rank.sink.intact = False  # The old weights are gone, so there is no going back to them.
            raise
        return version
