"""The driver's side of a standalone update: verl's order of steps, for each replica at its own pace."""

import asyncio
import contextlib
import functools
import time
import uuid
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakKeyDictionary

import ray
from verl.checkpoint_engine import CheckpointEngineWorker
from verl.single_controller.ray import RayClassWithInitArgs, RayWorkerGroup
from verl.utils.ray_utils import auto_await

from reshard import Report
from reshard._errors import Failure
from reshard.verl._attempts import attempt, error_of, in_time
from reshard.verl._route import Order, Route, Status, Step, account
from reshard.verl._settings import BACKEND, Settings


@dataclass
class _Memory:
    """What lasts from one of a manager's updates to the next."""

    route: Route = field(default_factory=Route)
    members: list[list[Any]] = field(default_factory=list)  # Each replica's actors, while that route is good.
    statuses: list[Status] = field(default_factory=list)  # Their helpers', after the first update by that route.
    # These have each replica's first server, since a replica may be given new ones.
    paused: set[Any] = field(default_factory=set)  # Each until it is resumed.
    released: set[Any] = field(default_factory=set)  # Their KV caches. SGLang 0.5.12 cannot release one twice.


_Helper = ray.remote(CheckpointEngineWorker)
_memories: "WeakKeyDictionary[Any, _Memory]" = WeakKeyDictionary()


def for_our_backend(stock: Callable[..., Any]) -> Any:
    """In the place of CheckpointEngineManager.update_weights, which stops all replicas if one fails."""

    @functools.wraps(stock)
    async def update_weights(manager: Any, global_steps: int | None = None) -> Any:
        if manager.backend != BACKEND:
            return await stock(manager, global_steps)
        return await _Update(manager, global_steps).run()

    return auto_await(update_weights)


def _group_of(helpers: list[Any]) -> Any:
    return RayWorkerGroup(worker_handles=helpers, ray_cls_with_init=RayClassWithInitArgs(cls=_Helper))


def _call_engines(group: Any, method: str, **arguments: Any) -> "asyncio.Future[list[Any]]":
    """The checkpoint engine on each worker of a group."""
    each = {name: [value] * group.world_size for name, value in arguments.items()}
    return asyncio.gather(*group.execute_checkpoint_engine([method] * group.world_size, **each))


class _Update:
    """A replica that fails takes no further part, and if it was paused it stays so."""

    def __init__(self, manager: Any, global_steps: int | None) -> None:
        self._trainers, self._replicas, self._global_steps = manager.actor_wg, list(manager.replicas), global_steps
        self._settings = Settings.of(manager.config)
        self._timeout = self._settings.timeout
        self._memory = _memories.setdefault(manager, _Memory())
        self._why_exported: str | None = None
        self._members: list[Any] = []  # The replicas, by their numbers on the route.
        self._failures: dict[Any, Failure] = {}
        self._paused_since: dict[Any, float] = {}
        self._longest_pause = 0.0

    async def run(self) -> dict[str, float]:
        # verl's calls to an actor wait their turn behind a training step, so this first one has no deadline.
        self._why_exported = (await _call_engines(self._trainers, "prepare"))[0]
        self._members = self._replicas
        await self._each(functools.partial(self._order, step="look"))  # The others serve while a frozen one is awaited.
        if not self._settings.staged:
            await self._each(self._pause)
        metrics = await self._update() if self._members else {}
        if self._failures:
            failures = {replica.replica_rank: failure for replica, failure in self._failures.items()}
            raise error_of(failures, len(self._replicas), self._global_steps)
        return metrics

    async def _each(self, work: Callable[[Any], Awaitable[None]]) -> None:
        await asyncio.gather(*(self._try(replica, work(replica)) for replica in self._members))
        self._members = [replica for replica in self._members if replica not in self._failures]

    async def _update(self) -> dict[str, float]:
        memory, actors = self._memory, [[*replica.workers, *replica.servers] for replica in self._members]
        is_new = memory.members != actors
        memory.members = []  # After a failure there is no telling what is left of the connection.
        if is_new:
            hosts = set(await self._ask_helpers("host"))
            opening = _call_engines(self._trainers, "init_process_group", replicas=len(actors), hosts=hosts)
            address, token = (await in_time(opening, self._timeout))[0]
            settings = self._settings
            memory.route = Route(address, token, uuid.uuid4().hex, check=settings.check, staged=settings.staged)

        sent = asyncio.ensure_future(self._send())
        await asyncio.gather(*(self._deliver(replica, sent, is_new) for replica in self._members))
        outcomes = await sent
        for number, replica in enumerate(self._members):
            if failure := _failure_in(outcomes, number):
                self._failures.setdefault(replica, failure)
        if self._failures.keys() & self._members:
            return {}
        if is_new:
            memory.statuses = await self._ask_helpers("status")
        memory.members = actors
        reports: list[Report] = [outcome["report"] for outcome in outcomes]
        sizes = [report.bytes_sent for report in reports]
        return account(replace(reports[0], pause=self._longest_pause), sizes, memory.statuses, aloud=True)

    async def _ask_helpers(self, question: str) -> list[Any]:
        helpers = _group_of([worker for replica in self._members for worker in replica.workers])
        return await in_time(_call_engines(helpers, question), self._timeout)

    async def _send(self) -> list[dict[str, Any]]:
        """What StandaloneEngine.send_weights returns on each rank."""
        calls = self._trainers.update_weights(global_steps=self._global_steps, mode=BACKEND)
        ranks = [asyncio.ensure_future(call) for call in calls]
        watch = asyncio.ensure_future(self._watch_trainer())
        first = asyncio.ensure_future(asyncio.wait([*ranks, watch], return_when=asyncio.FIRST_COMPLETED))
        outcomes: list[dict[str, Any]] = []

        async def gather() -> None:
            outcomes.extend(await asyncio.gather(*ranks))

        failure = await attempt(gather(), self._timeout, first)
        watch.cancel()
        if failure:
            failure = failure._replace(message=f"a trainer rank failed: {failure.message}")
            told = [rank.result() for rank in ranks if rank.done() and not (rank.cancelled() or rank.exception())]
            return [*told, {"failures": dict.fromkeys(range(len(self._members)), failure)}]
        return outcomes

    async def _watch_trainer(self) -> None:
        """Returns once a rank is silent or stuck. If all are, none is left to say so."""
        with contextlib.suppress(Exception):
            while True:
                await asyncio.sleep(self._timeout / 4)
                if any(await in_time(_call_engines(self._trainers, "is_stuck"), self._timeout)):
                    return

    async def _deliver(self, replica: Any, sent: "asyncio.Future[list[dict[str, Any]]]", is_new: bool) -> None:
        number, staged = self._members.index(replica), self._settings.staged
        step: Step = "listen" if staged else "receive"
        if (is_new or not staged) and not await self._try(replica, self._order(replica, step), sent):
            # Or the trainer might wait out its timeout for ranks that will never come.
            await attempt(_call_engines(self._trainers, "give_up", replica=number), self._timeout)
            return
        if staged and (_failure_in(await sent, number) or not await self._try(replica, self._swap(replica))):
            return
        await self._try(replica, self._resume(replica))

    async def _pause(self, replica: Any) -> None:
        self._paused_since[replica] = time.perf_counter()
        self._memory.paused.add(replica.servers[0])
        await replica.abort_all_requests()
        if replica.servers[0] not in self._memory.released:
            await replica.release_kv_cache()
            self._memory.released.add(replica.servers[0])

    async def _swap(self, replica: Any) -> None:
        await self._pause(replica)
        await self._order(replica, "swap")

    async def _resume(self, replica: Any) -> None:
        await replica.resume_kv_cache()
        self._memory.released.discard(replica.servers[0])
        if self._settings.audit:
            await self._order(replica, "audit")
        await replica.resume_generation()
        self._memory.paused.discard(replica.servers[0])
        self._longest_pause = max(self._longest_pause, time.perf_counter() - self._paused_since[replica])

    async def _order(self, replica: Any, step: Step) -> None:
        """verl lets only `update_weights` reach a helper's rollout adapter, so every step goes by that."""
        helpers = _group_of(replica.workers)
        route = Route() if step == "look" else replace(self._memory.route, replica=self._members.index(replica))
        order = Order(step, route, self._why_exported, is_paused=replica.servers[0] in self._memory.paused)
        await _call_engines(helpers, "expect", order=order)
        await asyncio.gather(*helpers.update_weights(global_steps=self._global_steps))

    async def _try(self, replica: Any, work: Awaitable[None], after: "asyncio.Future[Any] | None" = None) -> bool:
        # The engine's own deadlines are to run out first, as their errors say more.
        if failure := await attempt(work, 2 * self._timeout, after):
            self._failures[replica] = failure
        return not failure


def _failure_in(outcomes: Sequence[dict[str, Any]], replica: int) -> Failure | None:
    return next((outcome["failures"][replica] for outcome in outcomes if replica in outcome["failures"]), None)
