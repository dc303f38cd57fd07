"""Several replicas, and the trainer ranks that drive them. All ranks call the same methods, and get the same answers.

One rank drives a replica, unless that is shared: it then has a rank in every trainer process, and each drives its own.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from functools import partial
from types import TracebackType
from typing import Any, Generic, NamedTuple, TypeVar

from reshard._control.replica import Replica
from reshard._control.store_group import RankGoneError, all_gather_or_raise, own_rank
from reshard._errors import Error, Failure, InputError, PeerError
from reshard._utils.deadline import in_background
from reshard._utils.lifetime import Lifetime

T = TypeVar("T")
R = TypeVar("R", bound=Replica)


class Candidate(NamedTuple):
    """An engine that this rank could drive."""

    key: str  # Equal on all ranks that were given the same engine.
    is_near: bool
    make: Callable[[], Replica]
    is_shared: bool = False


def listed(engines: object) -> list[Any]:
    return [] if engines is None else list(engines) if isinstance(engines, list | tuple) else [engines]


class ReplicaSet(Generic[R]):
    def __init__(self, find: Callable[[], Sequence[Candidate]], timeout: float) -> None:
        self.timeout = timeout
        self.lifetime = Lifetime("updater")
        makers: dict[str, Callable[[], Any]] = {}

        def offer() -> list[tuple[str, bool, bool]]:
            candidates = find()
            makers.update((one.key, one.make) for one in candidates)
            return [(one.key, one.is_near, one.is_shared) for one in candidates]

        drivers = _choose_drivers(self.all_gather_or_raise(offer))
        if not drivers:
            raise InputError("no trainer rank was given an engine")
        self.size = len(drivers)
        self.replicas: dict[int, R] = {}  # Those that this rank drives, by their numbers among all.
        self.shared = {index for index, ranks in enumerate(drivers.values()) if len(ranks) > 1}
        own = {index: makers[key] for index, (key, ranks) in enumerate(drivers.items()) if own_rank() in ranks}
        self.all_gather_or_raise(lambda: self.replicas.update({index: make() for index, make in own.items()}))

    def all_gather_or_raise(self, work: Callable[[], T]) -> list[T]:
        self.lifetime.check()
        return all_gather_or_raise(work, self.timeout)

    def ask(self, question: Callable[[R], T]) -> list[T]:
        """For what takes no time. Raises the first failure."""
        answers = self.all_gather_or_raise(lambda: [question(replica) for replica in self.replicas.values()])
        return [answer for some in answers for answer in some]


class Coordinator(Generic[R]):
    """A replica that fails is left safe, and takes no further part. On leaving the round, every rank raises for it."""

    def __init__(self, replica_set: ReplicaSet[R], *, resume: bool = True, success: str = "") -> None:
        """`success` says what has become of the replicas that did not fail."""
        replica_set.lifetime.check()
        self._replica_set, self._resume, self._success = replica_set, resume, success
        self._cause: Exception | None = None
        self.failures: dict[int, tuple[Failure, str]] = {}  # Each with a remark on the state of the engine.

    @property
    def alive(self) -> list[int]:
        return [index for index in range(self._replica_set.size) if index not in self.failures]

    def each(self, action: Callable[[R], T]) -> dict[int, list[T]]:
        """Runs `action` on the replicas side by side. Returns, for those that are still in, each driver's result."""
        return self.collect(self.start(lambda _, replica: action(replica)))

    def start(self, action: Callable[[int, R], object]) -> dict[int, Future[Any]]:
        return {
            index: in_background(partial(self._attempt, index, action), daemon=True)
            for index in self._replica_set.replicas
            if index not in self.failures
        }

    def collect(self, started: Mapping[int, Future[Any]]) -> dict[int, list[Any]]:
        def outcomes() -> list[Any] | None:
            # A rank whose engine is slow says so in time, and is not taken for dead.
            is_done = not wait(started.values(), self._replica_set.timeout / 4).not_done
            return [(index, *future.result()) for index, future in started.items()] if is_done else None

        try:
            while None in (answers := self._replica_set.all_gather_or_raise(outcomes)):
                pass
        except RankGoneError:
            wait(started.values())
            raise
        results: dict[int, list[Any]] = {}
        failures: dict[int, list[tuple[Failure, str]]] = {}
        for index, result, failure, remark in (outcome for answer in answers for outcome in answer or ()):
            results.setdefault(index, []).append(result)
            if failure:
                failures.setdefault(index, []).append((Failure(*failure), remark))
        for index, some in failures.items():
            # The other ranks of a shared replica only see that the one at fault has left.
            failure, remark = min(some, key=lambda one: one[0].kind == PeerError.__name__)
            self.failures[index] = failure, self._recover_shared(index) if index in self._replica_set.shared else remark
            del results[index]
        return results

    def __enter__(self) -> "Coordinator[R]":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if isinstance(error, RankGoneError):
            own = self._replica_set.replicas.values()
            raise Failure.of(error).error("".join(replica.recover(self._resume) for replica in own)) from error
        if isinstance(error, Error):  # All ranks have it, and it is every replica's.
            self.each(partial(_fail, error))
        elif error is not None or not self.failures:
            return
        failures = [self.failures[index] for index in sorted(self.failures)]
        message = "; ".join(dict.fromkeys(failure.message for failure, _ in failures))
        remarks = "".join(remark for _, remark in failures)
        if self.alive and self._success:
            remarks += f"; {len(self.alive)} of the {self._replica_set.size} engines {self._success}"
        raise failures[0][0]._replace(message=message).error(remarks) from (self._cause or error)

    def _attempt(self, index: int, action: Callable[[int, R], object]) -> tuple[object, Failure | None, str]:
        replica = self._replica_set.replicas[index]
        try:
            return action(index, replica), None, ""
        except Exception as error:
            self._cause = self._cause or error
            return None, Failure.of(error), "" if index in self._replica_set.shared else replica.recover(self._resume)

    def _recover_shared(self, index: int) -> str:
        """Its ranks generate together, so none may serve unless all have the same weights."""
        replica = self._replica_set.replicas[index]
        if len(set(self._replica_set.all_gather_or_raise(lambda: replica.held_version))) > 1:
            replica.withdraw()
        return str(self._replica_set.all_gather_or_raise(lambda: replica.recover(self._resume))[0])


def _fail(error: Error, replica: Replica) -> None:
    raise error


def _choose_drivers(offers: Sequence[Sequence[tuple[str, bool, bool]]]) -> dict[str, list[int]]:
    """For each engine, a rank that is near it if there is one, and else the least busy. For a shared one, all ranks."""
    candidates: dict[tuple[str, bool], dict[int, bool]] = {}
    for rank, offered in enumerate(offers):
        for key, is_near, is_shared in offered:
            candidates.setdefault((key, is_shared), {})[rank] = is_near
    load: Counter[int] = Counter()
    drivers = {}
    for (key, is_shared), choices in candidates.items():
        if is_shared and (lacking := [rank for rank in range(len(offers)) if rank not in choices]):
            raise InputError(
                f"{key} has a rank in every trainer process, but trainer rank {lacking[0]} did not pass it"
            )
        best = min((not is_near, load[rank], rank) for rank, is_near in choices.items())[2]
        drivers[key] = list(choices) if is_shared else [best]
        load.update(drivers[key])
    return drivers
