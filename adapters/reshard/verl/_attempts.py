"""Work on one replica, which may fail or never end without holding up the others."""

import asyncio
from collections.abc import Awaitable, Mapping
from typing import Any, TypeVar

from ray.exceptions import RayActorError, RayTaskError

from reshard import Error, PeerError
from reshard._control.store_group import all_gather_or_raise
from reshard._errors import Failure

T = TypeVar("T")


async def in_time(work: Awaitable[T], timeout: float, after: "asyncio.Future[Any] | None" = None) -> T:
    """Ray's calls have no deadline. This one counts from when `after` is done, if that is given."""
    task = asyncio.ensure_future(work)
    if after is not None:
        await asyncio.wait([task, after], return_when=asyncio.FIRST_COMPLETED)
    done, _ = await asyncio.wait([task], timeout=timeout)
    if not done:
        task.cancel()  # It is not awaited, as its clearing up may call the same actor.
        raise PeerError(f"no answer within {timeout:g} s")
    return task.result()


async def attempt(work: Awaitable[Any], timeout: float, after: "asyncio.Future[Any] | None" = None) -> Failure | None:
    try:
        await in_time(work, timeout, after)
    except Exception as error:
        cause: BaseException = error
        while isinstance(cause, RayTaskError):  # Its text is the traceback of each actor on the way.
            cause = cause.cause
        return Failure.of(PeerError(str(cause)) if isinstance(cause, RayActorError) else cause)
    return None


async def on_all_ranks(
    work: Awaitable[Any], timeout: float, after: "asyncio.Future[Any] | None" = None
) -> list[tuple[Any, Failure | None]]:
    """Collective. Returns each rank's result, as JSON gives it back, or its failure."""
    task = asyncio.ensure_future(work)
    # The engine's own deadlines are to run out first, as their errors say more.
    own = asyncio.ensure_future(attempt(task, 2 * timeout, after))

    def state() -> tuple[Any, Failure | None] | None:
        return (None if own.result() else task.result(), own.result()) if own.done() else None

    states: list[Any] = [None]
    while None in states:  # A rank whose engine is slow says so in time, and is not taken for dead.
        await asyncio.wait([own], timeout=timeout / 4)
        states = await asyncio.to_thread(all_gather_or_raise, state, timeout)
    return [(result, failure and Failure(*failure)) for result, failure in states]


def error_of(failures: Mapping[int, Failure], replicas: int, global_steps: int | None) -> Error:
    """`failures` are by verl's ranks of the replicas."""
    ranks: dict[Failure, list[str]] = {}
    for rank, failure in sorted(failures.items()):
        ranks.setdefault(failure, []).append(str(rank))
    parts = [f"replica{'s' * (len(some) > 1)} {', '.join(some)}: {failure.message}" for failure, some in ranks.items()]
    if len(failures) < replicas:
        parts.append(f"{replicas - len(failures)} of the {replicas} replicas now serve step {global_steps}")
    return next(iter(ranks))._replace(message="; ".join(parts)).error()
