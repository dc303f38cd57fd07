import time
import uuid
from collections.abc import Callable, Mapping
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from dataclasses import asdict, replace
from functools import partial
from typing import Any, Generic, TypeVar

from reshard._control.coordinator import Coordinator, R, ReplicaSet
from reshard._control.report import EngineReport
from reshard._control.store_group import RankGoneError, default_address, job_token, own_rank
from reshard._engines import WorkerConfig
from reshard._errors import InputError, SystemError
from reshard._options import Options
from reshard._report import EVERY_TENSOR, Audit, Report
from reshard._transfer.sender import Sender
from reshard._transfer.sending import Sending
from reshard._utils.arguments import whole_number
from reshard._utils.deadline import fulfil, in_background
from reshard._utils.log import log_update

Self = TypeVar("Self", bound="Updater[Any]")

_POLL_SECONDS = 0.001


class Updater(Generic[R]):
    def __init__(
        self,
        model: Any,
        replica_set: ReplicaSet[R],
        *,
        level: int,
        check: bool,
        staged: bool,
        address: str | None,
        config: Any,
        options: Options,
    ) -> None:
        options = replace(options, token=job_token(options.token, replica_set.timeout))
        self._model, self._replica_set, self._address, self._config, self._options = (
            model,
            replica_set,
            address,
            config,
            options,
        )
        self._level, self._check, self._staged = level, check, staged
        self._fallbacks: Mapping[str, str] = {}
        self._sender: Sender | None = None
        self._connection = ""
        self._listening: set[int] = set()
        self._warned: set[str] = set()  # On this connection.
        self._hosted: list[int] = []  # The replicas that any trainer rank writes itself, as they are in its process.
        self._answers: dict[int, Future[Any]] = {}  # Of the calls in which the replicas receive this update.

    def update(self, version: int, *, resume: bool = True) -> EngineReport:
        """Pauses the engines and wakes their weights, writes, flushes their caches, sets `version`, and resumes.

        Without `resume` they stay paused, and their KV caches asleep, until `wake_up`. If one fails, the others are
        still updated. The error is then raised on every rank, and names any engine that is left paused.
        """
        version = whole_number("version", version, -(1 << 63), (1 << 63) - 1)
        with self._coordinator(f"now have version {version}", resume) as coordinator:
            changed = coordinator.each(self._refresh)
            try:
                if coordinator.alive:
                    report = self._update(coordinator, version, resume, any(map(any, changed.values())))
            except BaseException:
                self.close()
                raise
            if len(coordinator.alive) < len(changed):  # There is no telling what is left of their connections.
                self.close()
        assert report is not None
        return report

    def audit(self) -> Audit:
        """Has every rank of every engine read its weights again. Unless they are what the last update wrote, that
        engine is paused as incomplete, and SystemError is raised with its name and those of the rank and the tensor."""
        if self._level < 3:
            raise InputError("an audit needs level 3: whole tensors go through the engine's loader, and are not kept")
        if self._sender is None:
            raise InputError("there is nothing to audit: no update has succeeded since the last failure or close()")
        with self._coordinator("passed the audit") as coordinator:
            answers = coordinator.collect(coordinator.start(self._audit))
        audits = [one for drivers in answers.values() for some in drivers for one in some]
        if len(versions := sorted({one["version"] for one in audits})) > 1:
            raise InputError(f"the engines have passed the audit, but at different versions: {versions}")
        skipped = dict.fromkeys(name for one in audits for name in one["skipped"])
        return Audit(version=versions[0], bytes=sum(one["bytes"] for one in audits), skipped=tuple(skipped))

    def wake_up(self) -> None:
        """Follows an update that did not resume, once the trainer has made room for the KV caches."""
        with self._coordinator("are serving") as coordinator:
            coordinator.each(lambda replica: replica.wake_up())

    def close(self) -> None:
        """Frees the connection and its memory. A later update connects anew."""
        if not self._replica_set.lifetime.is_inherited and self._disconnect():
            calls = {one: in_background(one.disconnect, daemon=True) for one in self._replica_set.replicas.values()}
            wait([call for replica, call in calls.items() if not replica.needs_this_thread()])

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _coordinator(self, success: str, resume: bool = True) -> Coordinator[R]:
        return Coordinator(self._replica_set, resume=resume, success=success)

    def _refresh(self, replica: R) -> bool:
        replica.refresh()
        changed, replica.has_changed = replica.has_changed, False
        return changed

    def _audit(self, index: int, replica: R) -> list[dict[str, Any]]:
        replica.refresh()
        if replica.has_changed or not replica.intact:
            raise InputError(f"{replica} does not have our last update to audit")
        try:
            return [asdict(one) for one in replica.audit(self._settings(index))]
        except SystemError:
            replica.withdraw()
            raise

    def _update(self, coordinator: Coordinator[R], version: int, resume: bool, changed: bool) -> EngineReport | None:
        """Returns None if a replica has failed."""
        if changed or self._sender is None:
            self._connect()
        sender = self._sender
        assert sender is not None
        coordinator.each(self._prepare)
        if not (chosen := coordinator.alive):
            return None

        sent: Future[Sending] = Future()
        self._answers = {}
        started = coordinator.start(partial(self._deliver, sent, version, resume))
        fulfil(sent, lambda: sender.start(version, self._ready(chosen)))
        try:
            delivered = coordinator.collect(started)
            for index in set(chosen) - set(delivered):
                sender.interrupt(index)  # Or it might wait out its timeout for ranks that will never come.
            report: Report = sent.result().result()
        except BaseException as error:
            if not sent.exception():
                sent.result().cancel()
            # Without a rank, nobody knows what has become of the replicas that had not failed.
            if coordinator.failures and isinstance(error, Exception) and not isinstance(error, RankGoneError):
                return None
            raise
        if len(delivered) < len(chosen):
            return None
        pauses, warnings = zip(*(one for drivers in delivered.values() for one in drivers), strict=True)
        report = replace(report, pause=max(pauses), fallbacks={**report.fallbacks, **self._fallbacks})
        level = 2 if EVERY_TENSOR in report.fallbacks else self._level  # An engine may find that out as it connects.
        if own_rank() == 0:
            unheard = [warning for some in warnings for warning in some if warning not in self._warned]
            self._warned.update(unheard)
            log_update(report, level, unheard)
        return EngineReport(**vars(report), level=level)

    def _ready(self, chosen: list[int]) -> list[int]:
        """Waits until the ranks in the trainer's processes are about to receive. Leaves out replicas that failed.

        The Sender writes those ranks itself, which it may do only while the engine has made ready for that.
        """
        sender, hosted = self._sender, [index for index in self._hosted if index in chosen]
        assert sender is not None

        def fails(index: int) -> bool:
            deadline = time.monotonic() + self._options.timeout
            while not sender.is_receiver_waiting(index):
                if (index in self._answers and self._answers[index].done()) or time.monotonic() > deadline:
                    return True
                time.sleep(_POLL_SECONDS)
            return False

        if not hosted:
            return chosen
        own = [index for index in hosted if index in self._replica_set.replicas]
        failed = set().union(*self._replica_set.all_gather_or_raise(lambda: list(filter(fails, own))))
        for index in failed:
            sender.interrupt(index)
        return [index for index in chosen if index not in failed]

    def _deliver(
        self, sent: Future[Sending], version: int, resume: bool, index: int, replica: R
    ) -> tuple[float, list[str]]:
        """Each replica goes at its own pace. Returns how long it was paused, and its warnings."""
        settings = self._settings(index)
        if not self._staged:
            self._beside_sending(sent, index, partial(self._receive, replica, settings))
        else:
            is_new = index not in self._listening
            self._listening.add(index)
            self._beside_sending(sent, index, lambda: replica.listen(settings) if is_new else None)
            replica.pause()
            replica.swap(settings, version)
        replica.finish(version, resume)
        return replica.paused_seconds, replica.warnings

    def _prepare(self, replica: R) -> None:
        """Before the trainer's weights are lent."""
        if not (self._staged and replica.was_serving):
            replica.pause()

    def _receive(self, replica: R, settings: WorkerConfig) -> None:
        replica.receive(settings)

    def _beside_sending(self, sent: Future[Sending], index: int, call: Callable[[], None]) -> None:
        """Makes a call that the engine answers as the trainer sends. If one fails, the other is not waited out."""
        sender = self._sender
        assert sender is not None
        answer = self._answers[index] = in_background(call, daemon=True)
        outcome: Future[Any] = in_background(lambda: sent.result().result_of(index), daemon=True)
        wait([answer, outcome], return_when=FIRST_EXCEPTION)
        # The answer says whether the engine was written to.
        if wait([answer], self._options.timeout).done and (error := answer.exception()):
            wait([sent])
            sender.interrupt(index)
            raise error
        outcome.result()

    def _settings(self, index: int) -> WorkerConfig:
        assert self._sender is not None
        return WorkerConfig.of(self._sender.address, index, self._level, self._check, self._options, self._connection)

    def _connect(self) -> None:
        """Makes a Sender. An engine joins it in its next update."""
        self._disconnect()
        replica_set = self._replica_set
        default = default_address(
            self._are_engines_local(), replica_set.timeout
        )  # On every rank, whichever have an address.
        address, self._connection = replica_set.all_gather_or_raise(
            lambda: (self._address or default, uuid.uuid4().hex)
        )[0]
        replica_set.all_gather_or_raise(partial(self._open, address))
        # A staged engine receives on a thread of its own, and into host memory, wherever it is.
        own = [index for index, replica in replica_set.replicas.items() if replica.is_in_process and not self._staged]
        assert self._sender is not None
        self._sender.attach(own)
        self._hosted = sorted(set().union(*replica_set.all_gather_or_raise(lambda: own)))

    def _are_engines_local(self) -> bool:
        return all(replica.is_local for replica in self._replica_set.replicas.values())

    def _open(self, address: str) -> None:
        self._sender = Sender(
            self._model, address, replicas=self._replica_set.size, config=self._config, options=self._options
        )

    def _disconnect(self) -> bool:
        sender, self._sender = self._sender, None
        self._listening, self._warned = set(), set()
        if sender is not None:
            sender.close()
        return sender is not None
