import uuid
from collections.abc import Callable, Mapping
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from dataclasses import asdict, replace
from functools import partial
from typing import Any, Generic, TypeVar

from reshard._arguments import whole_number
from reshard._driving.fleet import Fleet, R, Round
from reshard._driving.report import EngineReport
from reshard._errors import InputError, SystemError
from reshard._log import log_update
from reshard._options import Options
from reshard._patience import fulfil, in_background
from reshard._report import EVERY_TENSOR, Audit, Report
from reshard._sender import Sender
from reshard._sending import Sending
from reshard._tracing import Settings
from reshard._trainer_ranks import RankGoneError, default_address, job_token, own_rank

Self = TypeVar("Self", bound="Updater[Any]")


class Updater(Generic[R]):
    def __init__(
        self,
        model: Any,
        fleet: Fleet[R],
        *,
        level: int,
        check: bool,
        staged: bool,
        address: str | None,
        config: Any,
        options: Options,
    ) -> None:
        options = replace(options, token=job_token(options.token, fleet.timeout))
        self._model, self._fleet, self._address, self._config, self._options = model, fleet, address, config, options
        self._level, self._unchecked, self._staged = level, check and level == 3, staged
        self._fallbacks: Mapping[str, str] = {}
        self._sender: Sender | None = None
        self._connection = ""
        self._checks = False  # Such a connection carries every tensor twice, so it serves for one update.
        self._listening: set[int] = set()
        self._warned: set[str] = set()  # On this connection.

    def update(self, version: int, *, resume: bool = True) -> EngineReport:
        """Pauses the engines and wakes their weights, writes, flushes their caches, sets `version`, and resumes.

        Without `resume` they stay paused, and their KV caches asleep, until `wake_up`. If one fails, the others are
        still updated. The error is then raised on every rank, and names any engine that is left paused.
        """
        version = whole_number("version", version, -(1 << 63), (1 << 63) - 1)
        with Round(self._fleet, resume=resume, success=f"now have version {version}") as round_:
            changed = round_.each(self._greet)
            try:
                if round_.alive:
                    report = self._update(round_, version, resume, any(changed.values()))
            except BaseException:
                self.close()
                raise
            if len(round_.alive) < len(changed):  # There is no telling what is left of their connections.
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
        with Round(self._fleet, success="passed the audit") as round_:
            answers = round_.collect(round_.start(self._audit))
        audits = [one for some in answers.values() for one in some]
        if len(versions := sorted({one["version"] for one in audits})) > 1:
            raise InputError(f"the engines have passed the audit, but at different versions: {versions}")
        skipped = dict.fromkeys(name for one in audits for name in one["skipped"])
        return Audit(version=versions[0], bytes=sum(one["bytes"] for one in audits), skipped=tuple(skipped))

    def wake_up(self) -> None:
        """Follows an update that did not resume, once the trainer has made room for the KV caches."""
        with Round(self._fleet, success="are serving") as round_:
            round_.each(lambda replica: replica.wake_up())

    def close(self) -> None:
        """Frees the connection and its memory. A later update connects anew."""
        if self._hang_up():
            wait([in_background(replica.disconnect, daemon=True) for replica in self._fleet.replicas.values()])

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _greet(self, replica: R) -> bool:
        replica.greet()
        changed, replica.has_changed = replica.has_changed, False
        return changed

    def _audit(self, index: int, replica: R) -> list[dict[str, Any]]:
        replica.greet()
        if replica.has_changed or not replica.intact:
            raise InputError(f"{replica} does not have our last update to audit")
        try:
            return [asdict(one) for one in replica.audit(self._settings(index))]
        except SystemError:
            replica.intact = False
            replica.pause()
            raise

    def _update(self, round_: Round[R], version: int, resume: bool, changed: bool) -> EngineReport | None:
        """Returns None if a replica has failed."""
        if changed or self._sender is None or self._checks != self._unchecked:
            self._connect()
        sender = self._sender
        assert sender is not None
        round_.each(self._prepare)
        if not (chosen := round_.alive):
            return None

        sent: Future[Sending] = Future()
        started = round_.start(partial(self._deliver, sent, version, resume))
        fulfil(sent, lambda: sender._start(version, chosen))
        try:
            delivered = round_.collect(started)
            for index in set(chosen) - set(delivered):
                sender._interrupt(index)  # Or it might wait out its timeout for ranks that will never come.
            report: Report = sent.result().result()
        except BaseException as error:
            if not sent.exception():
                sent.result()._stop()
            # Without a rank, nobody knows what has become of the replicas that had not failed.
            if round_.failures and isinstance(error, Exception) and not isinstance(error, RankGoneError):
                return None
            raise
        if len(delivered) < len(chosen):
            return None
        self._unchecked = False
        pauses, warnings = zip(*delivered.values(), strict=True)
        report = replace(report, pause=max(pauses), fallbacks={**report.fallbacks, **self._fallbacks})
        level = 2 if EVERY_TENSOR in report.fallbacks else self._level  # An engine may find that out as it connects.
        if own_rank() == 0:
            unheard = [warning for some in warnings for warning in some if warning not in self._warned]
            self._warned.update(unheard)
            log_update(report, level, unheard)
        return EngineReport(**vars(report), level=level, checked=self._checks and level == 3)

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

    def _receive(self, replica: R, settings: Settings) -> None:
        replica.receive(settings)

    def _beside_sending(self, sent: Future[Sending], index: int, call: Callable[[], None]) -> None:
        """Makes a call that the engine answers as the trainer sends. If one fails, the other is not waited out."""
        sender = self._sender
        assert sender is not None
        answer: Future[Any] = in_background(call, daemon=True)
        outcome: Future[Any] = in_background(lambda: sent.result()._outcome(index), daemon=True)
        wait([answer, outcome], return_when=FIRST_EXCEPTION)
        # The answer says whether the engine was written to.
        if wait([answer], self._options.timeout).done and (error := answer.exception()):
            wait([sent])
            sender._interrupt(index)
            raise error
        outcome.result()

    def _settings(self, index: int) -> Settings:
        assert self._sender is not None
        settings = Settings.of(self._sender.address, index, self._level, self._checks, self._options)
        return replace(settings, staged=self._staged, connection=self._connection)

    def _connect(self) -> None:
        """Makes a Sender. An engine joins it in its next update."""
        self._hang_up()
        fleet, self._checks = self._fleet, self._unchecked
        default = default_address(self._are_engines_local(), fleet.timeout)  # On every rank, whichever have an address.
        address, self._connection = fleet.together(lambda: (self._address or default, uuid.uuid4().hex))[0]
        fleet.together(partial(self._open, address))

    def _are_engines_local(self) -> bool:
        return all(replica.is_local for replica in self._fleet.replicas.values())

    def _open(self, address: str) -> None:
        self._sender = Sender(
            self._model, address, replicas=self._fleet.size, config=self._config, options=self._options
        )

    def _hang_up(self) -> bool:
        sender, self._sender = self._sender, None
        self._listening, self._warned = set(), set()
        if sender is not None:
            sender.close()
        return sender is not None
