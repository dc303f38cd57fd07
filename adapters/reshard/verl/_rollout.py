"""What the rollout adapters share: choosing a level, and the steps of an update."""

import contextlib
import os
import time
from collections.abc import AsyncIterator, Iterator
from functools import cached_property, partial
from typing import Any

import ray
from ray.exceptions import RayActorError

from reshard import InputError, PeerError
from reshard._errors import Failure
from reshard._utils.log import log
from reshard.verl._actor import Named, Weights
from reshard.verl._attempts import attempt
from reshard.verl._colocated import Colocated
from reshard.verl._route import LEVEL, Order, Status
from reshard.verl._settings import BACKEND, KEY, Settings
from reshard.verl._standalone import Incoming


class Rollout:
    """Goes before one of verl's server adapters. There is one beside each engine rank, in the trainer's process if
    they are colocated, and the first of a replica talks to its server."""

    config: Any
    model_config: Any
    replica_rank: int
    rollout_rank: int
    node_rank: int

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        config = self.config
        self._settings = Settings.of(config.checkpoint_engine)
        self._launch = config.engine_kwargs.get(config.name) or {}  # The engine's own arguments.
        self._replica_size: int = (
            config.tensor_model_parallel_size * config.data_parallel_size * config.pipeline_model_parallel_size
        )
        self._level = 0
        self._warnings: dict[str, None] = {}  # The engine's.
        self._failed_to_wake: Failure | None = None
        self._explained = False
        self._is_paused = False  # By us, after a failure. verl's colocated update neither pauses nor resumes.
        if self._settings.staged and config.checkpoint_engine.backend != BACKEND:
            raise InputError(f"{KEY}.staged needs the backend {BACKEND}: colocated replicas do not serve in an update")

    async def resume(self, tags: list[str]) -> None:
        """verl calls this for the weights before a colocated update, and for the KV cache after it."""
        wake = partial(super().resume, tags)  # type: ignore[misc]
        if tags == ["weights"]:  # Even if this fails, the other replicas need this rank's shards.
            self._failed_to_wake = await attempt(self._wake_weights(), 2 * self._settings.timeout)
        elif self._colocated.is_under_way:
            async with self._pausing_on_failure():
                await self._colocated.step(wake)
            await self._conclude()
        else:
            await wake()

    async def update_weights(self, weights: Iterator[Named], global_steps: int | None = None, **kwargs: Any) -> None:
        if not isinstance(weights, Weights | Incoming):
            if kwargs.get("peft_config"):  # Otherwise they come from another checkpoint engine.
                self._step_down(0, "LoRA is served as an adapter")
            self._require_awake()
            return await self._stock_update(weights, global_steps, **kwargs)

        if isinstance(weights, Weights) or weights.order.step == "look":
            await self._follow_restart()
            await self._look_for_obstacles()
        if why := self._why_stock(weights):
            self._step_down(0, why)
            await self._update_whole(0, weights, global_steps, **kwargs)
        elif self._is_at_level_1(weights):
            await self._update_whole(1, weights, global_steps, **kwargs)
        elif isinstance(weights, Incoming):
            await self._update_standalone(weights.order, global_steps)
        else:
            await self._update_colocated(weights, global_steps)
        if isinstance(weights, Incoming):
            weights.status = self._status()

    async def _server(self) -> Any:
        """verl's server actor on a replica's first rank, and None on the others."""
        raise NotImplementedError

    def _forget_server(self) -> None:
        """So that `_server` looks it up by its name again."""
        raise NotImplementedError

    async def _look_for_obstacles(self) -> None:
        """Collective, before each update: learns what `_why_no_shards` needs of the engine. It never raises."""

    def _is_at_level_1(self, weights: Weights | Incoming) -> bool:
        """All ranks say the same."""
        raise NotImplementedError

    def _why_no_shards(self) -> str | None:
        """What keeps the engine from level 3, as far as all ranks know. They say the same."""
        raise NotImplementedError

    async def _obstacle(self) -> str | None:
        """The same, with what the engine itself tells its first rank."""
        return self._why_no_shards()

    async def _update_in_groups(self, weights: Iterator[Named], global_steps: int | None, **kwargs: Any) -> None:
        """Level 1, with the flush and the version."""
        raise NotImplementedError

    async def _prepare(self, order: Order) -> None:
        """Comes before `_carry_out`, and if colocated before the trainer's weights are lent."""

    async def _carry_out(self, order: Order, global_steps: int | None) -> None:
        """At level 2 or 3. A write ends with the flush and the version."""
        raise NotImplementedError

    async def _stock_update(self, weights: Iterator[Named], global_steps: int | None, **kwargs: Any) -> None:
        await super().update_weights(weights, global_steps=global_steps, **kwargs)  # type: ignore[misc]

    def _why_stock(self, weights: Weights | Incoming) -> str | None:
        """Why only verl's own path gives the engine what it needs, or we would add nothing to it."""
        config, why_exported = self.config, weights.why_exported
        stored = getattr(self.model_config.hf_config, "quantization_config", None)
        if (config.qat or {}).get("enable"):
            return "the rollout is quantized by quantization-aware training"
        if config.quantization == "fp8":
            is_lower = self._settings.level in (1, 2)
            if why := why_exported or self._why_no_shards() or (is_lower and "another level is set"):
                return f"only level 3 quantizes to FP8, and {why}"
        elif config.quantization or self._launch.get("quantization") or stored:
            return "the rollout is quantized, and not by rollout.quantization=fp8"
        if config.mtp is not None and config.mtp.enable:
            return "the model has MTP layers, which are for a draft model"
        if config.disaggregation.enabled:
            return "prefill and decode run on separate servers"
        if why_exported and isinstance(weights, Weights) and not (self._settings.level or self._settings.proof):
            return f"verl must gather the weights anyway, as {why_exported}"
        return None

    async def _choose_level(self, why_exported: str | None) -> None:
        why = await self._obstacle()
        if why and self.config.quantization:
            raise InputError(f"only level 3 quantizes to FP8, and {why}; {KEY}.level=1 leaves it to verl")
        if why := why or (why_exported and f"the weights come from verl's exporter, as {why_exported}"):
            self._step_down(2, why)
        self._level = max(2, self._settings.level or (2 if why else 3))

    def _step_down(self, level: int, why: str) -> None:
        """Refuses if the user asked for more than `level`, and says why once if they left it open."""
        self._settings.require(max(level, 1), why)  # verl's own path, too, gathers and sends in groups.
        if self._settings.level is None and self._is_first and not self._explained:
            log.warning("Updating %s: %s", _way(level), why)
            self._explained = True

    @property
    def _is_first(self) -> bool:
        """Of the trainer's ranks, or of a standalone replica's."""
        return os.environ["RANK"] == "0"

    def _status(self) -> Status:
        return Status(self._level, list(self._warnings))

    async def _follow_restart(self) -> None:
        """A replica may have been given a new server, under the old one's name. If it has none, a later call fails."""
        with contextlib.suppress(ValueError, PeerError, RayActorError):
            if (server := await self._server()) is not None:
                name = f"{self.config.name}_server_{self.replica_rank}_{self.node_rank}"
                if server != ray.get_actor(name):
                    self._forget_server()
                    self._is_paused = False

    async def _wake_weights(self) -> None:
        await self._follow_restart()
        await super().resume(["weights"])  # type: ignore[misc]

    def _require_awake(self) -> None:
        failure, self._failed_to_wake = self._failed_to_wake, None
        if failure:
            raise failure.error()

    async def _update_whole(
        self, level: int, weights: Weights | Incoming, global_steps: int | None, **kwargs: Any
    ) -> None:
        """At level 1, or by verl's own path."""
        self._level, start = level, time.perf_counter()
        update = partial(self._update_in_groups if level else self._stock_update, weights, global_steps, **kwargs)
        if isinstance(weights, Incoming):
            return None if weights.order.step == "look" else await update()
        if name := self._settings.proof:
            raise InputError(f"{KEY}.{name} is set, but a colocated update {_way(level)} cannot have it; leave it out")
        if self.config.free_cache_engine:  # A failure leaves it asleep.
            self._require_awake()
            await update()
        else:
            async with self._pausing_on_failure():
                await update()
            await self._end_pause()
        weights.actor.metrics = {LEVEL: level}
        if self._is_first:
            log.info("Updated to version %s %s in %.3f s", global_steps, _way(level), time.perf_counter() - start)

    async def _update_standalone(self, order: Order, global_steps: int | None) -> None:
        if order.step == "look":
            await self._choose_level(order.why_exported)
        await self._prepare(order)
        await self._carry_out(order, global_steps)

    @cached_property
    def _colocated(self) -> Colocated:
        return Colocated(self._settings, self.replica_rank, self._replica_size, sleeps=self.config.free_cache_engine)

    async def _update_colocated(self, weights: Weights, global_steps: int | None) -> None:
        update = self._colocated
        update.begin(weights, global_steps)
        order = update.order("receive")

        async def prepare() -> None:
            self._require_awake()
            await self._choose_level(order.why_exported)
            await self._prepare(order)

        async with self._pausing_on_failure():
            await update.step(prepare)
            weights.actor.metrics = await update.write(partial(self._carry_out, order, global_steps), self._status)
        if not self.config.free_cache_engine:  # Or else verl is yet to make room for the KV cache, and wake it.
            await self._conclude()

    async def _conclude(self) -> None:
        update = self._colocated
        async with self._pausing_on_failure():
            if self._settings.audit:
                await update.step(partial(self._carry_out, update.order("audit"), None))
            await update.step(self._end_pause)
        await update.conclude(self._pause)

    @contextlib.asynccontextmanager
    async def _pausing_on_failure(self) -> AsyncIterator[None]:
        """For a failure that the ranks have not agreed on, after which there is no telling what the replica holds."""
        try:
            yield
        except Exception:
            if failure := await attempt(self._pause(), 2 * self._settings.timeout):
                log.error("Replica %s could not be paused, and must not serve: %s", self.replica_rank, failure.message)
            raise

    async def _pause(self) -> None:
        if (server := await self._server()) is not None:
            self._is_paused = True
            await server.abort_all_requests.remote()

    async def _end_pause(self) -> None:
        if self._is_paused:
            await (await self._server()).resume_generation.remote()
            self._is_paused = False


def _way(level: int) -> str:
    return f"at level {level}" if level else "by verl's own path"
