import contextlib
import threading

from reshard._endpoints import Sink
from reshard._engines.protocol import WorkerConfig
from reshard._errors import Error
from reshard._options import Options
from reshard._rendezvous.token import token_in_environment
from reshard._transfer.receiver import Receiver
from reshard._utils.deadline import in_background


class WorkerConnection:
    """A rank's Receiver, and the thread on which that receives if updates are staged."""

    def __init__(self, sink: Sink, config: WorkerConfig, rank: int, world_size: int, *, staged: bool) -> None:
        self.config, self.is_staged = config, staged
        options = Options(
            timeout=config.timeout,
            threads=config.threads,
            token=token_in_environment() or config.token,  # Whoever can call the engine can name a token.
            keep_device_memory=config.keep_device_memory,
        )
        self.receiver = Receiver(
            sink,
            config.address,
            rank=rank,
            world_size=world_size,
            replica=config.replica,
            staged=staged,
            options=options,
        )
        self._changed = threading.Condition()
        self._is_staging = False

    def start_staging(self) -> None:
        """Connects on this thread, as tracing borrows the model. Then stages updates while the connection lasts."""
        self.receiver.connect()
        self._is_staging = True
        in_background(self._stage, daemon=True)

    def swap(self, version: int) -> None:
        with self._changed:  # The trainer may have heard of the update's end before our thread has.
            self._changed.wait_for(
                lambda: self.receiver.staged_version == version or not self._is_staging, self.config.timeout
            )
        self.receiver.swap(version)

    def close(self) -> None:
        self._is_staging = False
        self.receiver.close()

    def _stage(self) -> None:
        try:
            while self._is_staging and self.receiver.is_connected:
                with contextlib.suppress(Error):  # The trainer raises it, unless it is only a long wait.
                    self.receiver.receive()
                with self._changed:
                    self._changed.notify_all()
        finally:
            with self._changed:
                self._is_staging = False
                self._changed.notify_all()
