"""The one dispatcher of the steps that a trainer asks of an engine's rank."""

import contextlib
import socket
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace

from reshard import Audit, Error, Options, Receiver, Sink
from reshard._engines.model import ModelAdapter
from reshard._engines.protocol import WorkerConfig, WorkerReply, WorkerRequest, WorkerStatus
from reshard._engines.sink import TracedSink
from reshard._engines.weight_state import WeightState, WeightTracker
from reshard._errors import Failure, InputError, SystemError
from reshard._rendezvous.token import token_in_environment
from reshard._utils.deadline import in_background
from reshard._utils.log import log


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


class EngineWorker:
    """One rank of an engine. Its methods are for the thread that runs the model, between two forward passes.

    Each connection gets a new adapter from `make_adapter`, since the model may have changed since the last.
    """

    def __init__(self, make_adapter: Callable[[], ModelAdapter]) -> None:
        self._make_adapter = make_adapter
        self._made: ModelAdapter | None = None
        self._connection: WorkerConnection | None = None
        self._label = "default"

    def handle(self, request: WorkerRequest) -> WorkerReply:
        """Takes one step. It never raises: SGLang would die of that, and vLLM would mix up its workers' replies."""
        try:
            return self._reply_to(request)
        except Exception as error:  # There is no telling what has become of the weights.
            return WorkerReply(WeightState.INCOMPLETE, has_written=True, failure=Failure.of(error))

    def open(self, config: WorkerConfig, *, staged: bool = False) -> WorkerConnection:
        """Returns the connection for `config`, in the place of any other. It does not wait for the trainer."""
        if config.keep_device_memory is None:
            config = replace(config, keep_device_memory=self._adapter.keep_device_memory)
        if self._connection is None or (self._connection.config, self._connection.is_staged) != (config, staged):
            self.close()
            adapter = self._adapter
            if reason := adapter.unsupported_reason():
                raise InputError(reason)
            sink = adapter.own_sink() or TracedSink(adapter, level=config.level, check=config.check)
            self._connection = WorkerConnection(sink, config, *adapter.rank_and_size(config.world_size), staged=staged)
            for warning in adapter.warnings():
                log.warning(warning)
        return self._connection

    def receive(self, config: WorkerConfig) -> int:
        """Takes one update and returns its version. Unlike `handle`, it raises."""
        receiver = self.open(config).receiver
        with self._writing():
            return receiver.receive().version

    def close(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = self._made = None

    @property
    def _adapter(self) -> ModelAdapter:
        self._made = self._made or self._make_adapter()
        return self._made

    def _reply_to(self, request: WorkerRequest) -> WorkerReply:
        tracker, warnings = self._tracker(), self._adapter.warnings()
        writes, failure, result = tracker.writes, None, None
        if request.forget:
            tracker.note_loss()
        try:
            result = self._take_step(request)
        except Exception as error:
            failure = Failure.of(error)
        self._adapter.after_step()

        has_written = tracker.writes != writes
        if tracker.is_incomplete:
            weights = WeightState.INCOMPLETE
        elif has_written:
            weights = WeightState.VALID
        else:  # Memory that sleeps cannot be read. If it has a copy, the sink will sample it once it is back.
            weights = self._adapter.state_in_sleep() or tracker.state(self._adapter.model)
        status = result if isinstance(result, WorkerStatus) else None
        audit = result if isinstance(result, Audit) else None
        return WorkerReply(weights, has_written, failure, warnings, status, audit)

    def _take_step(self, request: WorkerRequest) -> WorkerStatus | Audit | None:
        match request.step, request.config:
            case "status", _:
                return self._status()
            case "receive", WorkerConfig() as config:
                self.receive(config)
            case "start_staging", WorkerConfig() as config:
                self.open(config, staged=True).start_staging()
            case "swap", _:
                with self._writing():
                    self._connected().swap(request.version)
            case "audit", _:
                return self._audit()
            case "set_label", _:
                self._label = request.label
            case "close", WorkerConfig() as config:
                if self._connection and self._connection.config.connection == config.connection:
                    self.close()
            case step, _:
                raise InputError(f"the step {step} needs a config")
        return None

    def _status(self) -> WorkerStatus:
        return WorkerStatus(
            host=socket.gethostname(),
            connection=self._connection.config.connection if self._connection else "",
            label=self._label,
            is_asleep=self._adapter.state_in_sleep() is not None,
            lends_memory=self._adapter.lends_memory(),
            unsupported_reason=self._adapter.unsupported_reason(),
        )

    def _audit(self) -> Audit:
        try:
            return self._connected().receiver.audit()
        except SystemError:
            self._tracker().is_incomplete = True
            self._adapter.mark_incomplete(True)
            raise

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        adapter, tracker = self._adapter, self._tracker()
        writes = tracker.writes
        adapter.mark_incomplete(True)
        try:
            with adapter.writing():
                yield
            tracker.is_incomplete = False
        except BaseException:
            tracker.is_incomplete |= tracker.writes != writes  # Even after a commit, the engine's last steps are due.
            raise
        finally:
            adapter.mark_incomplete(tracker.is_incomplete)

    def _tracker(self) -> WeightTracker:
        tracker = WeightTracker.of(self._adapter.model, self._adapter.is_loaded())
        tracker.is_incomplete |= self._adapter.is_marked_incomplete()  # Perhaps by one of the engine's own updates.
        return tracker

    def _connected(self) -> WorkerConnection:
        if self._connection is None:
            raise InputError("this rank of the engine is not connected; was it started anew?")
        return self._connection
