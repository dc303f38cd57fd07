"""verl's adapter for vLLM, with our way of writing the weights."""

import contextlib
from collections.abc import AsyncIterator, Iterator
from dataclasses import replace
from typing import Any

from verl.utils.import_utils import load_class_from_fqn
from verl.workers.rollout.vllm_rollout import ServerAdapter

from reshard import InputError
from reshard._engines import WorkerRequest
from reshard.verl import _vllm_server
from reshard.verl._actor import Named, Weights
from reshard.verl._attempts import on_all_ranks
from reshard.verl._rollout import Rollout
from reshard.verl._route import WRITES, Order
from reshard.verl._settings import KEY
from reshard.verl._standalone import Incoming
from reshard.vllm import WorkerExtension
from reshard.vllm._worker import STEP

EXTENSION = "reshard.verl.vllm.WorkerExtension"


class VllmRollout(Rollout, ServerAdapter):  # type: ignore[misc, unused-ignore]
    server_handle: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        for name in "audit", "staged":
            if getattr(self._settings, name) and self.config.data_parallel_size > 1:
                raise InputError(f"{KEY}.{name} cannot be had: a data-parallel vLLM tells only of its first engine")
        extension = self._launch.get("worker_extension_cls")
        has_extension = extension and issubclass(load_class_from_fqn(extension), WorkerExtension)
        self._known_obstacle = (
            None if has_extension else f"rollout.engine_kwargs.vllm.worker_extension_cls is not {EXTENSION}"
        )
        self._has_looked = not has_extension

    async def _server(self) -> Any:
        return self.server_handle if self._ensure_server_handle() else None

    def _forget_server(self) -> None:
        self.server_handle = None

    async def _look_for_obstacles(self) -> None:
        async def ask() -> list[str]:
            async with self._checking_answers() as replies:
                await self._execute_method(STEP, args=(WorkerRequest("status").encode(),))
            return [reason for reply in replies if (reason := reply.status.unsupported_reason)]

        if not self._has_looked:
            outcomes = await on_all_ranks(ask(), self._settings.timeout)
            self._known_obstacle = next((why for found, _ in outcomes for why in found or ()), None)
            self._has_looked = not any(failure for _, failure in outcomes)

    def _is_at_level_1(self, weights: Weights | Incoming) -> bool:
        if why := self._why_no_shards():
            self._step_down(1, why)
        return bool(why) or self._settings.level == 1

    def _why_no_shards(self) -> str | None:
        return self._known_obstacle

    async def _update_in_groups(self, weights: Iterator[Named], global_steps: int | None, **kwargs: Any) -> None:
        async with self._checking_answers():  # verl makes one call for each bucket, and flushes once.
            await self._stock_update(weights, global_steps, **kwargs)

    async def _carry_out(self, order: Order, global_steps: int | None) -> None:
        if not self._ensure_server_handle():
            return
        settings = replace(order.route.settings(self._level, self._settings.options), world_size=self._replica_size)
        # verl has dropped the weights along with the KV cache, so a swap of only the changes will not do.
        forget = order.step == "swap" and self.config.free_cache_engine
        step: Any = {"look": "status", "listen": "start_staging"}.get(order.step, order.step)
        request = WorkerRequest(step, settings, global_steps or 0, forget=forget)
        async with self._checking_answers() as replies:
            await self._execute_method(STEP, args=(request.encode(),))
            if order.step in WRITES:
                await self.server_handle.clear_kv_cache.remote()
        self._warnings |= dict.fromkeys(text for reply in replies for text in reply.warnings)
        if order.step in WRITES and global_steps is not None:
            await self.server_handle.set_global_steps.remote(global_steps)

    @contextlib.asynccontextmanager
    async def _checking_answers(self) -> AsyncIterator[list[Any]]:
        """Afterwards, the list has what the workers have replied to our steps."""
        replies: list[Any] = []
        if not self._ensure_server_handle():
            yield replies
            return
        await self.server_handle.__ray_call__.remote(_vllm_server.check_answers)
        try:
            yield replies
        finally:
            replies += await self.server_handle.__ray_call__.remote(_vllm_server.stop_checking)
