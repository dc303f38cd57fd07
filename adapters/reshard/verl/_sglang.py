"""verl's adapter for SGLang, with our way of writing the weights."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any, TypeVar

from verl.workers.rollout.sglang_rollout.sglang_rollout import ServerAdapter

from reshard import Receiver
from reshard._control.store_group import all_gather_or_raise
from reshard._errors import Failure
from reshard._rendezvous.address import Address
from reshard._utils.deadline import in_background
from reshard.sglang import LOADER, Server
from reshard.sglang._arguments import obstacle_to_shards
from reshard.sglang._replica import Replica
from reshard.sglang._whole.checkpoint import Checkpoint
from reshard.sglang._whole.groups import groups
from reshard.sglang._whole.sink import FlatSink
from reshard.verl import _sglang_server
from reshard.verl._actor import Named, Weights
from reshard.verl._attempts import in_time
from reshard.verl._rollout import Rollout
from reshard.verl._route import WRITES, Order, Route
from reshard.verl._standalone import Incoming

T = TypeVar("T")


class _Replica(Replica):
    """One that is paused, woken and resumed through verl's server actor."""

    def meet(self, *, is_paused: bool, has_slept: bool) -> None:
        self.expect(has_slept)
        self.refresh()
        self.was_serving &= not is_paused

    @contextlib.contextmanager
    def recovering(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise Failure.of(error).error(self.recover(resume=False)) from error

    def _pause(self) -> None:
        pass

    def _wake(self, *tags: str) -> None:
        pass


async def _in_thread(work: Callable[[], T]) -> T:
    """Unlike asyncio's own threads, it has this one's GPU and streams."""
    return await asyncio.shield(asyncio.wrap_future(in_background(work, daemon=True)))


class SglangRollout(Rollout, ServerAdapter):  # type: ignore[misc, unused-ignore]
    _replica: _Replica | None = None  # On a replica's first rank.
    _flat: tuple[Route, Receiver] | None = None
    _surveyed = False
    _engine: Any

    async def _init_server_adapter(self) -> None:
        """Comes before each of verl's calls to the server, and each of ours."""
        if self._engine is None:
            await in_time(super()._init_server_adapter(), self._settings.timeout)
            if self._engine is not None:
                await in_time(self.server_actor.__ray_call__.remote(_sglang_server.mend), self._settings.timeout)

    async def _server(self) -> Any:
        await self._init_server_adapter()
        return None if self._engine is None else self.server_actor

    def _forget_server(self) -> None:
        if self._flat is not None:
            self._flat[1].close()
        self._engine = self._replica = self._flat = None

    async def _wake_weights(self) -> None:
        await self._follow_restart()
        if (server := await self._server()) is not None:
            await server.get_server_address.remote()  # Ray tells of a death, where verl's request would only retry.
        await super()._wake_weights()

    def _is_at_level_1(self, weights: Weights | Incoming) -> bool:
        # Groups that come whole from another job are what level 2 is.
        return self._settings.level == 1 and isinstance(weights, Weights)

    def _why_no_shards(self) -> str | None:
        if LOADER not in (self._launch.get("custom_weight_loader") or ()):
            return f"rollout.engine_kwargs.sglang.custom_weight_loader lacks {LOADER}"
        obstacle = obstacle_to_shards(self._launch)
        return obstacle and f"SGLang {obstacle}"

    async def _obstacle(self) -> str | None:
        replica = await self._find_replica()
        return self._why_no_shards() or (replica.why_no_shards() if replica else None)

    async def _find_replica(self) -> _Replica | None:
        await self._init_server_adapter()
        if self._engine is not None and self._replica is None:
            host, port = await in_time(self.server_actor.get_server_address.remote(), self._settings.timeout)
            keys = {name: self._launch.get(name) for name in ("api_key", "admin_api_key")}
            server = Server(f"http://{Address(host, port)}", **keys)
            make = partial(_Replica, server, self._settings.options, cuda_ipc=self._settings.cuda_ipc)
            self._replica = await _in_thread(make)
        return self._replica

    async def _update_in_groups(self, weights: Iterator[Named], global_steps: int | None, **kwargs: Any) -> None:
        assert isinstance(weights, Weights)
        replica = await self._find_replica()
        if not self._surveyed:
            tensors = weights.survey()
            all_gather_or_raise(
                lambda: self._checkpoint.check_all(tensors) if replica else None, self._settings.timeout
            )
            self._surveyed = True
        if replica is None:
            for _ in weights:  # The first rank needs this one in its gathers.
                pass
            return
        with replica.recovering():
            replica.meet(is_paused=True, has_slept=self.config.free_cache_engine)
            replica.check_takes_whole_tensors(self.model_config.local_path)
            replica.pause()
            for group in groups(weights, self.config.checkpoint_engine.update_weights_bucket_megabytes << 20):
                self._checkpoint.check(group)
                replica.load(group)
            replica.finish(global_steps or 0, resume=False)
        await self._set_version(global_steps)

    async def _prepare(self, order: Order) -> None:
        if (replica := self._replica) is None:
            return
        if self._level == 2 and order.step == "receive":  # On this thread, so that a sender on it drives the sink.
            self._open_flat_receiver(replica, order.route)

        def prepare() -> None:
            with replica.recovering():
                replica.meet(is_paused=order.is_paused, has_slept=order.has_slept)
                if self._level == 2:
                    replica.check_takes_whole_tensors(self.model_config.local_path)
                if order.step in WRITES:
                    replica.pause()
                    if self._level == 3:
                        replica.begin()

        await _in_thread(prepare)

    async def _carry_out(self, order: Order, global_steps: int | None) -> None:
        if self._replica is not None:
            await _in_thread(partial(self._take_step, self._replica, order, global_steps or 0))
            if order.step in WRITES:
                await self._set_version(global_steps)

    def _take_step(self, replica: _Replica, order: Order, version: int) -> None:
        settings = order.route.settings(self._level, self._settings.options)
        with replica.recovering():
            if order.step == "listen":
                replica.listen(settings)
            elif order.step == "audit":
                replica.audit(settings)
            elif order.step == "swap":
                replica.swap(settings, version)
            elif order.step == "receive" and self._level == 3:
                replica.receive(settings)
            elif order.step == "receive":
                assert self._flat is not None
                self._flat[1].receive()
            if order.step in WRITES:
                replica.finish(version, resume=False)

    @cached_property
    def _checkpoint(self) -> Checkpoint:
        return Checkpoint(self.model_config.local_path)

    def _open_flat_receiver(self, replica: Replica, route: Route) -> None:
        if self._flat is None or self._flat[0] != route:
            if self._flat is not None:
                self._flat[1].close()
            sink = FlatSink(replica.bucket, replica.load, self._checkpoint, None)
            self._flat = route, sink.receiver(route.address, route.replica, route.options(self._settings.options))

    async def _set_version(self, global_steps: int | None) -> None:
        if global_steps is not None:
            await self.server_actor.set_global_steps.remote(global_steps)
