"""A colocated update, in which the trainer's ranks are also those that talk to the replicas."""

import asyncio
import uuid
from collections.abc import Awaitable, Callable
from typing import Any

import torch.distributed as dist

from reshard import Error, Sender
from reshard._trainer_ranks import Failure, together
from reshard.verl._actor import Weights
from reshard.verl._attempts import attempt, error_of
from reshard.verl._route import Order, Route, Step, account
from reshard.verl._settings import Settings


class Colocated:
    """Every trainer rank has one, and calls the same methods. A rank whose replica fails goes on sending to the others.

    An update is `begin`, `write` and `conclude`, with `step` for whatever else a replica must do on the way.
    """

    def __init__(self, settings: Settings, replica: int, replica_size: int, *, sleeps: bool) -> None:
        self._settings, self._replica, self._sleeps = settings, replica, sleeps
        self._replicas = dist.get_world_size() // replica_size
        self._unchecked = settings.check
        self._sender: Sender | None = None
        self._route = Route()
        self._why_exported: str | None = None
        self._global_steps: int | None = None
        self._failures: dict[int, Failure] = {}
        self.is_under_way = False

    def order(self, step: Step) -> Order:
        return Order(step, self._route, self._why_exported, has_slept=self._sleeps and step == "receive")

    def begin(self, weights: Weights, global_steps: int | None) -> None:
        if self.is_under_way:  # The last one ended in the trainer's own error.
            self._hang_up()
        self.is_under_way, self._failures = True, {}
        self._why_exported, self._global_steps = weights.why_exported, global_steps
        if self._sender is None:
            self._sender = weights.actor.sender(self._replicas, self._settings.options)
            self._route = Route(self._sender.address, uuid.uuid4().hex, self._replica, self._unchecked)
        weights.actor.settle(weights)

    async def step(self, work: Callable[[], Awaitable[Any]], after: "asyncio.Future[Any] | None" = None) -> None:
        """Does this rank's part for its replica, unless that has failed. All ranks then know which have."""
        own = asyncio.sleep(0) if self._replica in self._failures else work()
        self._failures |= await self._on_all_ranks(own, after)

    async def write(self, receive: Callable[[], Awaitable[None]]) -> dict[str, float]:
        """Sends while the replicas receive. Returns the metrics, unless that fails."""
        sender, chosen = self._sender, set(range(self._replicas)) - self._failures.keys()
        assert sender is not None
        if not chosen:
            return {}
        sending = sender._start(self._global_steps or 0, chosen)
        sent = asyncio.ensure_future(asyncio.to_thread(sending.result))
        await self.step(receive, sent)
        lost = chosen & self._failures.keys()
        for replica in lost:
            sender._interrupt(replica)  # Or it might wait out its timeout for ranks that will never come.
        try:
            report = await sent
        except Error:
            if not lost:
                raise
        if lost:
            return {}
        sizes = await asyncio.to_thread(together, lambda: report.bytes_sent, self._settings.timeout)
        return account(report, sizes, aloud=dist.get_rank() == 0)

    async def conclude(self, pause: Callable[[], Awaitable[None]]) -> None:
        """Raises on every rank for the replicas that have failed, once they are paused."""
        if self._failures:
            for replica in await self._on_all_ranks(pause() if self._replica in self._failures else asyncio.sleep(0)):
                kind, message = self._failures[replica]
                self._failures[replica] = Failure(kind, f"{message}; it could not be paused, and must not serve")
        self.is_under_way = False
        if self._failures or self._unchecked:  # A connection that checks carries every tensor twice.
            self._hang_up()
        if self._failures:
            raise error_of(self._failures, self._replicas, self._global_steps)
        self._unchecked = False

    async def _on_all_ranks(
        self, work: Awaitable[Any], after: "asyncio.Future[Any] | None" = None
    ) -> dict[int, Failure]:
        """Returns each replica's first failure."""
        timeout = self._settings.timeout
        # The engine's own deadlines are to run out first, as their errors say more.
        own = asyncio.ensure_future(attempt(work, 2 * timeout, after))

        def state() -> tuple[int, Failure | None] | None:
            return (self._replica, own.result()) if own.done() else None

        states: list[Any] = [None]
        while None in states:  # A rank whose engine is slow says so in time, and is not taken for dead.
            await asyncio.wait([own], timeout=timeout / 4)
            states = await asyncio.to_thread(together, state, timeout)
        return {replica: Failure(*failure) for replica, failure in reversed(states) if failure}

    def _hang_up(self) -> None:
        sender, self._sender = self._sender, None
        if sender is not None:
            sender.close()
