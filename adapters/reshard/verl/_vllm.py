"""verl's adapter for vLLM, with our way of writing the weights."""

from collections.abc import Iterator
from typing import Any

from verl.utils.import_utils import load_class_from_fqn
from verl.workers.rollout.vllm_rollout import ServerAdapter

from reshard import Sender
from reshard.verl._actor import Named
from reshard.verl._rollout import Rollout, send
from reshard.verl._route import Route
from reshard.vllm import WorkerExtension

EXTENSION = "reshard.verl.vllm.WorkerExtension"


class VllmRollout(Rollout, ServerAdapter):  # type: ignore[misc, unused-ignore]
    async def _obstacle(self) -> tuple[int, str]:
        extension = self._launch.get("worker_extension_cls")
        if extension and issubclass(load_class_from_fqn(extension), WorkerExtension):
            return 3, ""
        return 1, f"rollout.engine_kwargs.vllm.worker_extension_cls is not {EXTENSION}"

    async def _update_in_groups(self, weights: Iterator[Named], global_steps: int | None, **kwargs: Any) -> None:
        await self._stock_update(
            weights, global_steps, **kwargs
        )  # It makes one call for each bucket, and flushes once.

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
        await self.server_handle.clear_kv_cache.remote()
        if global_steps is not None:
            await self.server_handle.set_global_steps.remote(global_steps)
