"""The transfer in which a Sender reads the trainer's shards, and the engines' workers receive from it."""

import uuid
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from reshard import Error, InputError, Options, Sender, Sending
from reshard._control.coordinator import Coordinator
from reshard._control.replica import Replica
from reshard._control.store_group import RankGoneError, default_address, job_token, own_rank
from reshard._control.transfer import Transfer
from reshard._engines import WorkerConfig
from reshard._errors import needs_whole_model
from reshard._report import EVERY_TENSOR, EngineReport
from reshard._utils.deadline import Deadline, in_background
from reshard._utils.log import log_update

_POLL_SECONDS = 0.001


class SenderTransfer(Transfer):
    def __init__(
        self,
        coordinator: Coordinator,
        model: Any,
        *,
        level: int,
        options: Options,
        check: bool = False,
        staged: bool = False,
        address: str | None = None,
        **sending: Any,
    ) -> None:
        """Every rank makes one. The arguments are those of an Updater, and those in `sending` go to the Sender."""
        self.level, self.is_staged = level, staged
        self.fallbacks: Mapping[str, str] = {}  # For each report, besides those that the workers find.
        self.sender: Sender | None = None
        self._coordinator, self._model, self._check = coordinator, model, check
        self._address, self._sender_arguments = address, sending
        self._options = replace(options, token=job_token(options.token, coordinator.timeout))
        self._sending: Sending | None = None
        self._answers: dict[int, Future[Any]] = {}  # Of the calls in which the replicas receive this update.
        # These last as long as the connection.
        self._staging: set[int] = set()
        self._warned: set[str] = set()
        self._in_process: list[int] = []  # The replicas that have a worker in the process of any trainer rank.

    def connect(self, anew: bool) -> None:
        """Makes a Sender. An engine joins it in its next update."""
        self._answers = {}
        if self.sender is not None and not anew:
            return
        self._close_sender()
        coordinator = self._coordinator
        default = default_address(self._are_receivers_local(), coordinator.timeout)  # Even if a rank has an address.
        address, connection = coordinator.all_gather(lambda: (self._address or default, uuid.uuid4().hex))[0]
        # A staged engine receives on a thread of its own, and into host memory, wherever it is.
        own = [number for number, one in coordinator.replicas.items() if one.status.is_in_process]
        opened = coordinator.all_gather(partial(self._open, address, connection, [] if self.is_staged else own))
        self._in_process = sorted(set().union(*opened))

    def prepare(self, replica: Replica) -> None:
        if replica.status.unsupported_reason:  # SGLang, for one, would die of a loader that it does not know.
            raise InputError(replica.status.unsupported_reason)

    def start(self, version: int, replicas: Sequence[int]) -> Sending:
        assert self.sender is not None
        self._sending = self.sender.start(version, self._ready(self.sender, replicas))
        return self._sending

    def deliver(self, replica: Replica, started: Future[Sending]) -> None:
        """The engine answers its call as the trainer sends. If one of the two fails, the other is not waited out."""
        sender, number = self.sender, replica.number
        assert sender is not None
        answer = self._answers[number] = in_background(partial(self._receive, replica), daemon=True)
        outcome: Future[Any] = in_background(lambda: started.result().result_of(number), daemon=True)
        wait([answer, outcome], return_when=FIRST_EXCEPTION)
        # The answer says whether the engine was written to.
        if wait([answer], self._options.timeout).done and (error := answer.exception()):
            wait([started])
            sender.interrupt(number)
            raise error
        # A sink that hands whole tensors to a server knows nothing of that server's weights.
        if (left := outcome.result().left_unchanged) and self.level < 3 and not replica.had_weights:
            raise needs_whole_model(str(replica), left)

    def finish(
        self, started: Future[Sending], lost: Collection[int], pause: float, warnings: Sequence[str]
    ) -> EngineReport | None:
        assert self.sender is not None
        for number in lost:
            self.sender.interrupt(number)  # Or it might wait out its timeout for ranks that will never come.
        try:
            report = started.result().result()
        except Exception as error:
            if not lost or isinstance(error, RankGoneError):
                raise
        if lost:
            return None
        report = replace(report, pause=pause, fallbacks={**report.fallbacks, **self.fallbacks})
        level = min(self.level, 2 if EVERY_TENSOR in report.fallbacks else 3)  # Workers find that out as they connect.
        if own_rank() == 0:
            log_update(report, level, [warning for warning in warnings if warning not in self._warned])
            self._warned.update(warnings)
        return EngineReport(**vars(report), level=level)

    def close(self) -> None:
        if not self._coordinator.lifetime.is_inherited and self.sender is not None:
            self._close_sender()
            clients = [replica.client for replica in self._coordinator.replicas.values()]
            calls = {client: in_background(client.disconnect, daemon=True) for client in clients}
            awaited = [call for client, call in calls.items() if not client.needs_this_thread()]
            wait(awaited, self._coordinator.timeout / 4)  # Or the other ranks might take this one for dead.

    def _are_receivers_local(self) -> bool:
        return all(replica.status.is_local for replica in self._coordinator.replicas.values())

    def _open(self, address: str, connection: str, in_process: list[int]) -> list[int]:
        coordinator, options = self._coordinator, self._options
        count = len(coordinator.numbers)
        self.sender = Sender(self._model, address, replicas=count, options=options, **self._sender_arguments)
        self.sender.attach(in_process)
        config = WorkerConfig(self.sender.address, 0, self.level, self._check, options.timeout, token=options.token)
        config = replace(config, threads=options.threads, keep_device_memory=options.keep_device_memory)
        for number, replica in coordinator.replicas.items():
            replica.config = replace(config, replica=number, connection=connection)
        return in_process

    def _ready(self, sender: Sender, replicas: Sequence[int]) -> Sequence[int]:
        """Waits until the workers in the trainer's processes are about to receive. Leaves out replicas that failed.

        The Sender writes those workers itself, which it may do only while the engine has made ready for that.
        """

        def fails(number: int) -> bool:
            for _ in Deadline(self._options.timeout).tries(_POLL_SECONDS, _POLL_SECONDS):
                if sender.is_receiver_waiting(number):
                    return False
                if number in self._answers and self._answers[number].done():
                    break
            return True

        if not (in_process := [number for number in self._in_process if number in replicas]):
            return replicas
        own = [number for number in in_process if number in self._coordinator.replicas]
        failed = set().union(*self._coordinator.all_gather(lambda: list(filter(fails, own))))
        for number in failed:
            sender.interrupt(number)
        return [number for number in replicas if number not in failed]

    def _receive(self, replica: Replica) -> None:
        if not self.is_staged:
            replica.call_workers("receive")
        elif replica.number not in self._staging:
            self._staging.add(replica.number)
            replica.call_workers("start_staging")

    def _close_sender(self) -> None:
        sender, sending, self.sender, self._sending = self.sender, self._sending, None, None
        self._staging, self._warned = set(), set()
        if sending is not None:
            sending.cancel()
        if sender is not None:
            with suppress(Error):  # It raises an update's failure that nobody has asked for, and so not on every rank.
                sender.close()
