"""verl's adapter for SGLang, with our way of writing the weights."""

import asyncio
import contextlib
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from verl.workers.rollout.sglang_rollout.sglang_rollout import ServerAdapter

from reshard import Error, Receiver, Sender
from reshard._meeting.address import Address
from reshard._trainer_ranks import together
from reshard.sglang import Server
from reshard.sglang._checkpoint import Checkpoint
from reshard.sglang._flat import FlatSink
from reshard.sglang._groups import groups
from reshard.sglang._replica import Replica
from reshard.verl._actor import Named, Weights
from reshard.verl._rollout import Rollout
from reshard.verl._route import Route
from reshard.verl._standalone import Incoming


class SglangRollout(Rollout, ServerAdapter):  # type: ignore[misc, unused-ignore]
    _replica: Replica | None = None  # On a replica's first rank.
    _flat: tuple[Route, Receiver] | None = None
    _surveyed = False

    async def _obstacle(self) -> tuple[int, str]:
        await self._init_server_adapter()
        if self._engine is not None and self._replica is None:
            host, port = await self.server_actor.get_server_address.remote()
            keys = {name: self._launch.get(name) for name in ("api_key", "admin_api_key")}
            server = Server(f"http://{Address(host, port)}", **keys)
            self._replica = Replica(server, self._settings.options, cuda_ipc=self._settings.cuda_ipc)
        why = self._replica and self._replica.why_no_shards()
        return (2, why) if why else (3, "")

    async def _update_in_groups(self, weights: Iterator[Named], global_steps: int | None, **kwargs: Any) -> None:
        if isinstance(weights, Incoming):  # The groups come whole from the trainer, which is what level 2 is.
            await self._update(2, weights.route, None, global_steps)
            return
        assert isinstance(weights, Weights)
        if not self._surveyed:
            tensors = weights.survey()
            together(
                lambda: self._checkpoint.check_all(tensors) if self._replica else None, self._settings.options.timeout
            )
            self._surveyed = True
        if self._replica is None:
            for _ in weights:  # The first rank needs this one in its gathers.
                pass
            return
        with self._replica.writing(global_steps or 0):
            for group in groups(weights, self.config.checkpoint_engine.update_weights_bucket_megabytes << 20):
                self._checkpoint.check(group)
                self._replica.load(group)
        await self._set_version(global_steps)

    async def _update(self, level: int, route: Route, sender: Sender | None, global_steps: int | None) -> None:
        replica = self._replica
        if replica is None:
            await self._send(sender, global_steps)
            return
        with replica.writing(global_steps or 0):
            if level == 3:
                with contextlib.suppress(Error):  # `receive` tries again, and then the other ranks hear of it.
                    replica.begin()  # Before the trainer's weights are lent.
                call = asyncio.to_thread(replica.receive, route.settings(level, self._settings.options))
                await self._send(sender, global_steps, call)
            else:
                receiver = self._flat_receiver(replica, route)
                await self._send(sender, global_steps)  # A sender in this thread drives the receiver's sink.
                receiver.receive()
        await self._set_version(global_steps)

    @cached_property
    def _checkpoint(self) -> Checkpoint:
        return Checkpoint(self.model_config.local_path)

    def _flat_receiver(self, replica: Replica, route: Route) -> Receiver:
        if self._flat is None or self._flat[0] != route:
            if self._flat is not None:
                self._flat[1].close()
            sink = FlatSink(replica, self._checkpoint)
            self._flat = route, sink.receiver(route.address, route.replica, self._settings.options)
        return self._flat[1]

    async def _set_version(self, global_steps: int | None) -> None:
        if global_steps is not None:
            await self.server_actor.set_global_steps.remote(global_steps)
