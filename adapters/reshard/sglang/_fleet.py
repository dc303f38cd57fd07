"""Several replicas, each driven by one trainer rank, and taken through an update in step."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from reshard._errors import Error, InputError
from reshard._options import Options
from reshard._trainer_ranks import Failure, own_rank, together
from reshard.sglang._clients import client_of
from reshard.sglang._replica import INCOMPLETE, Replica

T = TypeVar("T")


class Fleet:
    """Every rank makes one, with the engines that it can reach. An engine that several name is one replica."""

    def __init__(self, engines: object, options: Options) -> None:
        self._timeout = options.timeout
        listed = [] if engines is None else list(engines) if isinstance(engines, list | tuple) else [engines]
        known: dict[str, object] = {}

        def offer() -> list[tuple[str, bool]]:
            offers = []
            for engine in listed:
                client = client_of(engine)
                key = client._identity() or f"engine {id(engine)} of rank {own_rank()}"
                known[key] = engine
                offers.append((key, client._shares_memory()))
            return offers

        drivers = _choose_drivers(self.together(offer))
        if not drivers:
            raise InputError("no trainer rank was given an engine")
        self.size = len(drivers)
        self.replicas: dict[int, Replica] = {}  # Those that this rank drives, by their numbers among all.
        own = {index: known[key] for index, (key, rank) in enumerate(drivers.items()) if rank == own_rank()}
        self.together(lambda: self.replicas.update({index: Replica(engine, options) for index, engine in own.items()}))

    def together(self, work: Callable[[], T]) -> list[T]:
        return together(work, self._timeout)

    def each(self, action: Callable[[Replica], T]) -> list[T]:
        """Runs `action` on all replicas at once. Every rank gets the results, or the error."""

        def work() -> list[T]:
            if len(self.replicas) < 2:
                return [action(replica) for replica in self.replicas.values()]
            with ThreadPoolExecutor(len(self.replicas)) as pool:
                return [future.result() for future in [pool.submit(action, r) for r in self.replicas.values()]]

        return [result for results in self.together(work) for result in results]

    @contextlib.contextmanager
    def updating(self, version: int, asleep: bool, resume: bool = True) -> Iterator[bool]:
        """The body writes the weights, and must raise on all ranks or on none. It is told if any engine has changed."""
        paused: set[Replica] = set()

        def prepare(replica: Replica) -> bool:
            changed = replica.pause()
            paused.add(replica)
            if asleep:
                replica.wake_weights()
            return changed

        def finish(replica: Replica) -> None:
            replica.intact = False
            replica.end()
            if resume:
                replica.wake_the_rest()
            replica.flush()
            replica.set_version(version)
            replica.intact = True

        def recover(replica: Replica) -> str:
            """Returns what the user must know of the state that the replica is left in."""
            if replica in paused:
                replica.abandon()
            try:
                if replica.intact:
                    if replica in paused:
                        if not resume:
                            return f"; {replica} has whole weights, and is left paused"
                        replica.resume()
                    return ""
                replica.set_version(INCOMPLETE)
            except Error:
                if replica.intact:
                    return f"; {replica} has whole weights, but may be left paused"
            return f"; {replica} is left paused, and its weights are incomplete until an update succeeds"

        try:
            yield any(self.each(prepare))
            self.each(finish)
        except Error as error:
            raise Failure.of(error).error("".join(self.each(recover))) from error
        if resume:
            self.each(Replica.resume)


def _choose_drivers(offers: Sequence[Sequence[tuple[str, bool]]]) -> dict[str, int]:
    """For each engine, a rank that shares its memory if there is one, and else the least busy."""
    candidates: dict[str, list[tuple[bool, int]]] = {}
    for rank, offered in enumerate(offers):
        for key, shares_memory in offered:
            candidates.setdefault(key, []).append((shares_memory, rank))
    load: Counter[int] = Counter()
    drivers = {}
    for key, choices in candidates.items():
        drivers[key] = min((not shares_memory, load[rank], rank) for shares_memory, rank in choices)[2]
        load[drivers[key]] += 1
    return drivers
