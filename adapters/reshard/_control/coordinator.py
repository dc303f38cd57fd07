"""The lifecycle of an update, which every engine, level and RL framework shares.

Each engine is a replica, and goes through these states at its own pace. Its version label is in brackets.

                  begin: ask for its status
                              |
                              v     start_staging, if staged
      +--------------->  SERVING [old]  <---+
      |                       |  `----------'
      | resume, if it         | pause, wake the weights
      | was serving           v
      +---- failure ---  PAUSED [incomplete]  <------------------------------+
                              | receive, or swap                             | the next update
                              v                                              |
                         WRITTEN [incomplete]  --- failure --->  INCOMPLETE [incomplete], paused
                              | post-process, flush, set the version         ^
                              v                                              |
                         UPDATED [new], paused  --- a failed audit ----------+
                              | wake the KV cache, audit, resume
                              v
                         SERVING [new]

A failure while PAUSED gives the old label back, unless the weights were lost in sleep, or incomplete to begin with.
A replica that fails takes no further part, and `end` raises for it on every rank. The label is kept by the engine, so
a trainer that is killed leaves it behind for the next.

The phases are `begin`, then `write`, `resume` or `audit`, and then `end`. All trainer ranks make the same calls, and
get the same answers. One rank drives a replica, unless that is shared: it then has a worker in every trainer process,
and each rank drives its own.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from typing import Any, NamedTuple, TypeVar

from reshard._control.client import EngineClient
from reshard._control.replica import Replica
from reshard._control.store_group import RankGoneError, all_gather_or_raise, own_rank
from reshard._control.transfer import Transfer
from reshard._engines import WeightState
from reshard._errors import Error, Failure, InputError, PeerError, join_errors
from reshard._report import Audit, EngineReport
from reshard._utils.deadline import fulfil, in_background
from reshard._utils.lifetime import Lifetime

T = TypeVar("T")


class Candidate(NamedTuple):
    """An engine that this rank could drive."""

    key: str  # Equal on all ranks that were given the same engine.
    is_near: bool
    make: Callable[[], EngineClient]
    is_shared: bool = False
    number: int | None = None  # In reports and errors. The default is its place among all.


class Coordinator:
    def __init__(
        self, find: Callable[[], Sequence[Candidate]], timeout: float, *, audits: bool = False, is_alone: bool = False
    ) -> None:
        """With `audits`, each update ends with one. A rank that `is_alone` agrees on nothing with the others."""
        self.timeout, self._audits, self._is_alone = timeout, audits, is_alone
        self.lifetime = Lifetime("updater")
        self.numbers: list[int] = []  # Of all replicas.
        self.replicas: dict[int, Replica] = {}  # Those that this rank drives.
        self.failures: dict[int, tuple[Failure, str]] = {}  # Since `begin`, each with a remark on the engine's state.
        self._shared: set[int] = set()
        self._cause: Exception | None = None
        self._resumes, self._has_changed = True, False
        self._share_out(find)

    @property
    def alive(self) -> list[int]:
        return [number for number in self.numbers if number not in self.failures]

    def all_gather(self, work: Callable[[], T]) -> list[T]:
        self.lifetime.check()
        return [work()] if self._is_alone else all_gather_or_raise(work, self.timeout)

    def ask(self, question: Callable[[Replica], T]) -> list[T]:
        """Asks of every replica what takes no time. Raises the first failure."""
        answers = self.all_gather(lambda: [question(replica) for replica in self.replicas.values()])
        return [answer for some in answers for answer in some]

    def begin(self, *, resume: bool = True) -> str | None:
        """Asks every engine for its status. Returns why the workers of one can take no update, if that is so.

        Without `resume`, `write` leaves the engines paused, whether it succeeds or not.
        """
        self.lifetime.check()
        self.failures, self._cause, self._resumes = {}, None, resume
        blocked = [replica for replica in self.replicas.values() if replica.client.needs_this_thread()]

        def refresh(replica: Replica) -> tuple[bool, str | None]:
            if replica in blocked:
                raise InputError(
                    f"{replica} cannot answer while its event loop waits for the Updater; call that on another thread, "
                    "as with `await asyncio.to_thread(updater.update, version)`"
                )
            status = replica.refresh()
            return replica.needs_connection, status.unsupported_reason

        with self._recovering():
            answers = self._each(refresh)
            self._has_changed = any(needs_connection for needs_connection, _ in answers)
            return next((reason for _, reason in answers if reason), None)
        return None

    def write(self, version: int, transfer: Transfer) -> EngineReport | None:
        """Returns the transfer's report, unless a replica fails."""
        before, report = self.alive, None
        with self._recovering():
            try:
                report = self._write(version, transfer) if before else None
            except BaseException:
                transfer.close()
                raise
            if self.alive != before:
                transfer.close()
        return report

    def resume(self) -> None:
        """Follows a write that did not resume, once the trainer has made room for the KV caches."""
        with self._recovering():
            self._each(lambda replica: replica.resume(audits=self._audits))

    def audit(self) -> list[Audit]:
        """Returns those of all workers of the replicas that pass."""
        with self._recovering():
            answers = self._each(lambda replica: [asdict(one) for one in replica.audit()])
            return [Audit(**one) for some in answers for one in some]
        return []

    def end(self, success: str) -> None:
        """Raises for the replicas that have failed since `begin`. `success` says what has become of the others."""
        if self.failures:
            errors = {number: failure.error() for number, (failure, _) in self.failures.items()}
            remarks = "".join(remark for _, (_, remark) in sorted(self.failures.items()))
            if self.alive:
                remarks += f"; {len(self.alive)} of the {len(self.numbers)} engines {success}"
            raise Failure.of(join_errors(errors, is_alone=self.numbers == [0])).error(remarks) from self._cause

    def _write(self, version: int, transfer: Transfer) -> EngineReport | None:
        started: Future[Any] = Future()

        def prepare(replica: Replica) -> None:
            replica.needs_connection = False
            transfer.prepare(replica)
            if not (transfer.is_staged and replica.status.is_serving) or replica.is_incomplete:
                replica.pause()

        def deliver(replica: Replica) -> tuple[float, list[str]]:
            transfer.deliver(replica, started)
            if transfer.is_staged:
                replica.pause()
                replica.call_workers("swap", version)
            replica.commit(version)
            if self._resumes:
                replica.resume(audits=self._audits)
            return replica.paused_seconds, replica.warnings

        transfer.connect(anew=self._has_changed)
        self._each(prepare)
        if not (chosen := self.alive):
            return None
        deliveries = self._start(deliver)
        fulfil(started, partial(transfer.start, version, chosen))
        results = self._collect(deliveries)
        pause = max((seconds for seconds, _ in results), default=0.0)
        warnings = [warning for _, some in results for warning in some]
        return transfer.finish(started, self.failures.keys() & chosen, pause, warnings)

    @contextmanager
    def _recovering(self) -> Iterator[None]:
        """Handles an error that is no single replica's."""
        try:
            try:
                yield
            except RankGoneError:
                raise
            except Error as error:  # All ranks have it, and every replica fails with it.
                self._each(partial(_raise, error))
        except RankGoneError as error:  # Nobody knows what has become of the other ranks' replicas.
            remarks = "".join(replica.recover(self._resumes) for replica in self.replicas.values())
            raise Failure.of(error).error(remarks) from error

    def _each(self, action: Callable[[Replica], Any]) -> list[Any]:
        """Runs `action` on the replicas side by side. Returns the results of those that are still in, from JSON."""
        return self._collect(self._start(action))

    def _start(self, action: Callable[[Replica], Any]) -> dict[int, Future[Any]]:
        own = {number: replica for number, replica in self.replicas.items() if number not in self.failures}
        return {number: in_background(partial(self._attempt, one, action), daemon=True) for number, one in own.items()}

    def _attempt(self, replica: Replica, action: Callable[[Replica], Any]) -> tuple[Any, Failure | None, str]:
        try:
            return action(replica), None, ""
        except Exception as error:
            self._cause = self._cause or error
            return None, Failure.of(error), "" if replica.number in self._shared else replica.recover(self._resumes)

    def _collect(self, attempts: Mapping[int, Future[Any]]) -> list[Any]:
        def own_outcomes() -> list[Any] | None:
            # A rank whose engine is slow says so in time, and is not taken for dead.
            is_done = not wait(attempts.values(), self.timeout / 4).not_done
            return [(number, *future.result()) for number, future in attempts.items()] if is_done else None

        try:
            while None in (answers := self.all_gather(own_outcomes)):
                pass
        except RankGoneError:
            wait(attempts.values())
            raise
        outcomes = [outcome for answer in answers for outcome in answer or ()]
        failures: dict[int, list[tuple[Failure, str]]] = {}
        for number, _, failure, remark in outcomes:
            if failure:
                failures.setdefault(number, []).append((Failure(*failure), remark))
        for number, some in failures.items():
            # The other ranks of a shared replica only see that the one at fault has left.
            failure, remark = min(some, key=lambda one: one[0].kind == PeerError.__name__)
            self.failures[number] = failure, self._recover_shared(number) if number in self._shared else remark
        return [result for number, result, _, _ in outcomes if number not in failures]

    def _recover_shared(self, number: int) -> str:
        """Its workers generate together, so none may serve unless all have the same weights."""
        replica = self.replicas[number]
        if len(set(self.all_gather(lambda: replica.version))) > 1:
            replica.weights = WeightState.INCOMPLETE
        return self.all_gather(lambda: replica.recover(self._resumes))[0]

    def _share_out(self, find: Callable[[], Sequence[Candidate]]) -> None:
        """Gives each engine to a rank that is near it if there is one, and else to the least busy."""
        own: dict[str, Candidate] = {}

        def offer() -> list[tuple[str, bool, int | None, bool]]:
            own.update((one.key, one) for one in find())
            return [(one.key, one.is_shared, one.number, one.is_near) for one in own.values()]

        offers = self.all_gather(offer)
        nearness: dict[tuple[str, bool, int | None], dict[int, bool]] = {}
        for rank, offered in enumerate(offers):
            for key, is_shared, number, is_near in offered:
                nearness.setdefault((key, is_shared, number), {})[rank] = is_near
        if not nearness:
            raise InputError("no trainer rank was given an engine")
        load: Counter[int] = Counter()
        driven: dict[int, Candidate] = {}
        for place, ((key, is_shared, number), ranks) in enumerate(nearness.items()):
            if is_shared and (lacking := [rank for rank in range(len(offers)) if rank not in ranks]):
                raise InputError(
                    f"{key} has a rank in every trainer process, but trainer rank {lacking[0]} did not pass it"
                )
            drivers = list(ranks) if is_shared else [min(ranks, key=lambda rank: (not ranks[rank], load[rank]))]
            load.update(drivers)
            self.numbers.append(number := place if number is None else number)
            if len(drivers) > 1:
                self._shared.add(number)
            if self._is_alone or own_rank() in drivers:
                driven[number] = own[key]
        self.all_gather(lambda: self.replicas.update({n: Replica(n, one.make()) for n, one in driven.items()}))


def _raise(error: Error, replica: Replica) -> None:
    raise error
