"""verl's adapter for vLLM, with our way of writing the weights."""

import contextlib
from collections.abc import AsyncIterator, Iterator
from typing import Any

from verl.utils.import_utils import load_class_from_fqn
from verl.workers.rollout.vllm_rollout import ServerAdapter

from reshard import Sender, SystemError
from reshard.verl._actor import Named
from reshard.verl._rollout import Rollout, send
from reshard.verl._route import Route
from reshard.vllm import WorkerExtension

EXTENSION = "reshard.verl.vllm.WorkerExtension"


def _insist_on_flushing(server: Any, insist: bool) -> None:
    """Runs in verl's server actor, which drops vLLM's answer."""
    vars(server.engine).pop("reset_prefix_cache", None)
    flush = server.engine.reset_prefix_cache

    async def flush_or_raise(*args: Any, **kwargs: Any) -> bool:
        if await flush(*args, **kwargs) is False:  # Old releases give no answer.
            raise SystemError("vLLM could not flush its prefix cache, which is of the old weights")
        return True

    if insist:
        server.engine.reset_prefix_cache = flush_or_raise


class VllmRollout(Rollout, ServerAdapter):  # type: ignore[misc, unused-ignore]
    async def _obstacle(self) -> tuple[int, str]:
        extension = self._launch.get("worker_extension_cls")
        if extension and issubclass(load_class_from_fqn(extension), WorkerExtension):
            return 3, ""
        return 1, f"rollout.engine_kwargs.vllm.worker_extension_cls is not {EXTENSION}"

    async def _update_in_groups(self, weights: Iterator[Named], global_steps: int | None, **kwargs: Any) -> None:
        async with self._failing_with_the_flush():  # verl makes one call for each bucket, and flushes once.
            await self._stock_update(weights, global_steps, **kwargs)

    async def _update(self, level: int, route: Route, sender: Sender | None, global_steps: int | None) -> None:
        if not self._ensure_server_handle():
            await send(sender, global_steps)
            return
        arguments = {
            "address": route.address,
            "replica": route.replica,
            "level": level,
            "check": route.check and level == 3,
            "timeout": self._settings.options.timeout,
            "world_size": self._replica_size,
        }
        await send(sender, global_steps, self._execute_method("reshard_receive", kwargs=arguments))
        async with self._failing_with_the_flush():
            await self.server_handle.clear_kv_cache.remote()
        if global_steps is not None:
            await self.server_handle.set_global_steps.remote(global_steps)

    @contextlib.asynccontextmanager
    async def _failing_with_the_flush(self) -> AsyncIterator[None]:
        if not self._ensure_server_handle():
            yield
            return
        await self.server_handle.__ray_call__.remote(_insist_on_flushing, True)
        try:
            yield
        finally:
            await self.server_handle.__ray_call__.remote(_insist_on_flushing, False)
