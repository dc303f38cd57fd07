"""A colocated update, in which the trainer's ranks are also those that talk to the replicas."""

import asyncio
import os
import uuid
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any

import torch.distributed as dist

from reshard import Error, Options, Sender
from reshard._control.store_group import all_gather_or_raise
from reshard._errors import Failure
from reshard.verl._actor import Weights
from reshard.verl._attempts import error_of, on_all_ranks
from reshard.verl._route import Order, Route, Status, Step, account
from reshard.verl._settings import Settings


class Colocated:
    """Every trainer rank has one, and calls the same methods. A rank whose replica fails goes on sending to the others.

    An update is `begin`, `write` and `conclude`, with `step` for whatever else a replica must do on the way.
    """

    def __init__(self, settings: Settings, replica: int, replica_size: int, *, sleeps: bool) -> None:
        self._settings, self._replica, self._sleeps = settings, replica, sleeps
        self._replica_size, self._replicas = replica_size, dist.get_world_size() // replica_size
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
            self._disconnect()
        self.is_under_way, self._failures = True, {}
        self._why_exported, self._global_steps = weights.why_exported, global_steps
        if self._sender is None:
            self._sender, token = weights.actor.listen(self._replicas, self._options(), engines_are_local=True)
            self._route = Route(self._sender.address, token, uuid.uuid4().hex, self._replica, self._settings.check)
        weights.actor.settle(weights)

    async def step(self, work: Callable[[], Awaitable[Any]], after: "asyncio.Future[Any] | None" = None) -> None:
        """Does this rank's part for its replica, unless that has failed. All ranks then know which have."""
        own = asyncio.sleep(0) if self._replica in self._failures else work()
        self._failures |= await self._on_all_ranks(own, after)

    async def write(self, receive: Callable[[], Awaitable[None]], status: Callable[[], Status]) -> dict[str, float]:
        """Sends while the replicas receive. Returns the metrics, unless that fails."""
        sender, chosen = self._sender, set(range(self._replicas)) - self._failures.keys()
        assert sender is not None
        if not chosen:
            return {}
        sending = sender.start(self._global_steps or 0, chosen)
        sent = asyncio.ensure_future(asyncio.to_thread(sending.result))
        await self.step(receive, sent)
        lost = chosen & self._failures.keys()
        for replica in lost:
            sender.interrupt(replica)  # Or it might wait out its timeout for ranks that will never come.
        try:
            report = await sent
        except Error:
            if not lost:
                raise
        if lost:
            return {}
        ranks = await asyncio.to_thread(
            all_gather_or_raise, lambda: (report.bytes_sent, status()), self._settings.timeout
        )
        sizes, statuses = [size for size, _ in ranks], [Status(*fields) for _, fields in ranks]
        return account(report, sizes, statuses, aloud=dist.get_rank() == 0)

    async def conclude(self, pause: Callable[[], Awaitable[None]]) -> None:
        """Raises on every rank for the replicas that have failed, once they are paused."""
        if self._failures:
            for replica in await self._on_all_ranks(pause() if self._replica in self._failures else asyncio.sleep(0)):
                kind, message = self._failures[replica]
                self._failures[replica] = Failure(kind, f"{message}; it could not be paused, and must not serve")
        self.is_under_way = False
        if self._failures:
            self._disconnect()
            raise error_of(self._failures, self._replicas, self._global_steps)

    async def _on_all_ranks(
        self, work: Awaitable[Any], after: "asyncio.Future[Any] | None" = None
    ) -> dict[int, Failure]:
        """Returns each replica's first failure."""
        outcomes = reversed(list(enumerate(await on_all_ranks(work, self._settings.timeout, after))))
        return {rank // self._replica_size: failure for rank, (_, failure) in outcomes if failure}

    def _options(self) -> Options:
        """Between hosts, separate connections would each have an NCCL communicator, and take turns."""
        options, spans_hosts = self._settings.options, dist.get_world_size() > int(os.environ["RAY_LOCAL_WORLD_SIZE"])
        return replace(options, fan_out=True) if spans_hosts and not self._settings.has_chosen_fan_out else options

    def _disconnect(self) -> None:
        sender, self._sender = self._sender, None
        if sender is not None:
            sender.close()
