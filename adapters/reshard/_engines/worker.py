"""One engine rank's end of a connection."""

import contextlib
import threading
from dataclasses import dataclass, field

from reshard._endpoints import Sink
from reshard._errors import Error
from reshard._options import Options
from reshard._rendezvous.token import token_in_environment
from reshard._report import Audit
from reshard._transfer.receiver import Receiver
from reshard._utils.deadline import in_background


@dataclass(frozen=True)
class WorkerConfig:
    """What an engine's rank is told. The connection is kept while they stay equal."""

    address: str
    replica: int = 0
    level: int = 3
    check: bool = False
    timeout: float = Options.timeout
    world_size: int | None = None  # The ranks of the replica, if they do not know.
    threads: int | None = None
    token: str | None = field(default=None, repr=False)
    staged: bool = False
    connection: str = ""  # Tells apart Senders that have had the same address.
    keep_device_memory: bool | None = None

    @staticmethod
    def of(address: str, replica: int, level: int, check: bool, options: Options) -> "WorkerConfig":
        """The engine gets the job's token. The one in the user's file is never passed on."""
        token = options.token or token_in_environment()
        return WorkerConfig(
            address,
            replica,
            level,
            check,
            options.timeout,
            threads=options.threads,
            token=token,
            keep_device_memory=options.keep_device_memory,
        )


class EngineWorker:
    """Its methods are for the thread that runs the model, between two steps."""

    def __init__(self, sink: Sink, settings: WorkerConfig, rank: int, world_size: int) -> None:
        self.sink, self.settings = sink, settings
        token = token_in_environment() or settings.token  # Whoever can call the engine can name a token.
        self._receiver = Receiver(
            sink,
            settings.address,
            rank=rank,
            world_size=world_size,
            replica=settings.replica,
            staged=settings.staged,
            options=Options(
                timeout=settings.timeout,
                threads=settings.threads,
                token=token,
                keep_device_memory=settings.keep_device_memory,
            ),
        )
        self._changed = threading.Condition()
        self._is_listening = False

    def receive(self) -> int:
        return self._receiver.receive().version

    def listen(self) -> None:
        """Connects here, as tracing borrows the model. Then it stages updates for as long as that connection lasts."""
        self._receiver.connect()
        self._is_listening = True
        in_background(self._stage, daemon=True)

    def swap(self, version: int) -> None:
        with self._changed:  # The trainer may have heard of the end before our thread has.
            self._changed.wait_for(
                lambda: self._receiver.staged_version == version or not self._is_listening, self.settings.timeout
            )
        self._receiver.swap(version)

    def audit(self) -> Audit:
        return self._receiver.audit()

    def close(self) -> None:
        self._is_listening = False
        self._receiver.close()

    def _stage(self) -> None:
        try:
            while self._is_listening and self._receiver.is_connected:
                with contextlib.suppress(Error):  # The trainer raises it, unless it is only a long wait.
                    self._receiver.receive()
                with self._changed:
                    self._changed.notify_all()
        finally:
            with self._changed:
                self._is_listening = False
                self._changed.notify_all()
