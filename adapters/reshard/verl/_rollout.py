"""What the rollout adapters share: choosing a level, and the Sender of a colocated update."""

import asyncio
from collections.abc import Awaitable, Iterator
from typing import Any

import torch.distributed as dist

from reshard import InputError, Sender
from reshard.verl._actor import Named, Weights, address_on_rank_zero
from reshard.verl._route import Route, account, log
from reshard.verl._settings import KEY, Settings
from reshard.verl._standalone import Incoming

GRACE_SECONDS = 2.0


class Rollout:
    """Goes before one of verl's server adapters. There is one beside each engine rank, in the trainer's process if
    they are colocated, and the first of a replica talks to its server."""

    config: Any
    model_config: Any
    replica_rank: int
    rollout_rank: int

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        config = self.config
        self._settings = Settings.of(config.checkpoint_engine)
        self._launch = config.engine_kwargs.get(config.name) or {}  # The engine's own arguments.
        self._replica_size: int = (
            config.tensor_model_parallel_size * config.data_parallel_size * config.pipeline_model_parallel_size
        )
        self._unchecked = self._settings.check
        self._sender: Sender | None = None
        self._explained = False

    async def update_weights(self, weights: Iterator[Named], global_steps: int | None = None, **kwargs: Any) -> None:
        if not isinstance(weights, Weights | Incoming):
            if kwargs.get("peft_config"):  # Otherwise they come from another checkpoint engine.
                self._step_down(0, "LoRA is served as an adapter")
            await self._stock_update(weights, global_steps, **kwargs)
        elif why := self._why_stock():
            self._step_down(0, why)
            await self._stock_update(weights, global_steps, **kwargs)
        elif (level := await self._level(weights.why_exported)) == 1:
            await self._update_in_groups(weights, global_steps, **kwargs)
        elif isinstance(weights, Incoming):
            await self._update(level, weights.route, None, global_steps)
        else:
            await self._update_colocated(level, weights, global_steps)

    async def _obstacle(self) -> tuple[int, str]:
        """The highest level that the engine can take, and why no higher. If it is 1, it is so on every rank."""
        raise NotImplementedError

    async def _update_in_groups(self, weights: Iterator[Named], global_steps: int | None, **kwargs: Any) -> None:
        """Level 1, with the flush and the version."""
        raise NotImplementedError

    async def _update(self, level: int, route: Route, sender: Sender | None, global_steps: int | None) -> None:
        """Level 2 or 3, with the flush and the version. Without a `sender`, the trainer is another job."""
        raise NotImplementedError

    async def _stock_update(self, weights: Iterator[Named], global_steps: int | None, **kwargs: Any) -> None:
        await super().update_weights(weights, global_steps=global_steps, **kwargs)  # type: ignore[misc]

    def _why_stock(self) -> str | None:
        """Why only verl's own path gives the engine what it needs."""
        config = self.config
        stored = getattr(self.model_config.hf_config, "quantization_config", None)
        if config.quantization or self._launch.get("quantization") or stored or (config.qat or {}).get("enable"):
            return "the rollout is quantized"
        if config.mtp is not None and config.mtp.enable:
            return "the model has MTP layers, which are for a draft model"
        if config.disaggregation.enabled:
            return "prefill and decode run on separate servers"
        return None

    async def _level(self, why_exported: str | None) -> int:
        highest, why = await self._obstacle()
        if why_exported and highest == 3:
            highest, why = 2, f"the weights come from verl's exporter, as {why_exported}"
        if highest < 3:
            self._step_down(highest, why)
        return self._settings.level or highest

    def _step_down(self, level: int, why: str) -> None:
        """Refuses if the user asked for more than `level`, and says why once if they left it open."""
        asked = self._settings.level
        if asked is not None and asked > level:
            raise InputError(f"{KEY}.level is {asked}, which cannot be had: {why}")
        if asked is None and self.rollout_rank == 0 and not self._explained:
            log.warning("Updating %s: %s", f"at level {level}" if level else "by verl's own path", why)
            self._explained = True

    async def _update_colocated(self, level: int, weights: Weights, global_steps: int | None) -> None:
        if self._sender is None:
            replicas = dist.get_world_size() // self._replica_size
            self._sender = weights.actor.sender(address_on_rank_zero(0), replicas, self._settings.options)
        weights.actor.settle(weights)
        route = Route(self._sender.address, self.replica_rank, self._unchecked)
        await self._update(level, route, self._sender, global_steps)
        if self._unchecked:  # That connection carries every tensor twice.
            await asyncio.to_thread(dist.barrier)  # Rank 0 listens for all replicas.
            self._sender.close()
            self._sender, self._unchecked = None, False

    async def _send(self, sender: Sender | None, global_steps: int | None, *receiving: Awaitable[Any]) -> None:
        """Sends, if this process has the `sender`, while its replica receives. If one fails, neither is waited out."""
        answer: asyncio.Future[Any] = asyncio.gather(*receiving)
        if sender is None:
            await answer
            return
        replicas = range(dist.get_world_size() // self._replica_size)
        sending = sender._start(global_steps or 0, replicas)
        sent: asyncio.Future[Any] = asyncio.ensure_future(asyncio.to_thread(sending.result))
        await asyncio.wait([answer, sent], return_when=asyncio.FIRST_EXCEPTION)
        await asyncio.wait([answer], timeout=self._settings.options.timeout)  # It says if the engine was written to.
        if answer.done() and (error := answer.exception()):
            outcome = asyncio.ensure_future(asyncio.to_thread(sending._outcome, self.replica_rank))
            # If the ranks had joined, the Sender knows already, and the connection is good for another try.
            if not (await asyncio.wait([outcome], timeout=GRACE_SECONDS))[0]:
                sender._interrupt(self.replica_rank)
            await asyncio.gather(sent, outcome, return_exceptions=True)
            raise error
        report = await sent
        await answer
        if dist.get_rank() == 0:
            account(report)
