"""What the rollout adapters share: they turn verl's calls of a colocated update into those of our VerlUpdater."""

import contextlib
import os
from collections.abc import Iterator
from functools import partial
from typing import Any

import ray

from reshard._control import Candidate
from reshard.verl._actor import Actor, Named, Weights
from reshard.verl._clients import ColocatedClient
from reshard.verl._settings import Settings
from reshard.verl._updater import VerlUpdater


class Rollout:
    """Goes before one of verl's server adapters. There is one beside each engine rank, in the trainer's process if
    they are colocated, and the first of a replica talks to its server.

    verl wakes the weights, writes, offloads the trainer, and wakes the KV cache. We wake the weights with the write.
    """

    config: Any
    replica_rank: int
    node_rank: int

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._settings = Settings.of(self.config)
        self._updater = VerlUpdater(self.config, self._settings, self._candidates, is_colocated=True)

    async def resume(self, tags: list[str]) -> None:
        if tags == ["weights"] and Actor.current is not None and not Actor.current.serves_adapters:
            return
        if self._updater.is_under_way:
            await self._updater.end()
        else:
            await super().resume(tags)  # type: ignore[misc]

    async def update_weights(self, weights: Iterator[Named], global_steps: int | None = None, **kwargs: Any) -> None:
        verls_write = partial(super().update_weights, weights, **kwargs)  # type: ignore[misc]
        if isinstance(weights, Weights):
            weights.actor.metrics = await self._updater.write(weights, global_steps, verls_write)
            return
        if kwargs.get("peft_config"):  # Otherwise this is a helper of a standalone replica.
            self._updater.levels.step_down(0, "LoRA is served as an adapter")
        await self.find_server()
        await verls_write(global_steps=global_steps)

    async def find_server(self) -> Any:
        """verl's server actor, or None on a rank that talks to none. A new one has the name of the old."""
        if (server := await self._server()) is not None:
            with contextlib.suppress(ValueError):  # There is none now, which the next call will show.
                if server != ray.get_actor(f"{self.config.name}_server_{self.replica_rank}_{self.node_rank}"):
                    self._forget_server()
                    return await self._server()
        return server

    async def wake(self, tag: str) -> None:
        await super().resume([tag])  # type: ignore[misc]

    def _candidates(self, level: int) -> list[Candidate]:
        make = partial(ColocatedClient, self, self.replica_rank, self.config, self._settings, level)
        return [Candidate(os.environ["RANK"], True, make, number=self.replica_rank)] * self._talks_to_server()

    def _talks_to_server(self) -> bool:
        raise NotImplementedError

    async def _server(self) -> Any:
        raise NotImplementedError

    def _forget_server(self) -> None:
        """So that `_server` looks it up by its name again."""
        raise NotImplementedError
