"""verl's adapter for vLLM, with our way of writing the weights."""

import contextlib
import importlib
import json
import re
from collections.abc import AsyncIterator, Iterator
from dataclasses import asdict, replace
from functools import cache
from typing import Any

import vllm
from verl.utils.import_utils import load_class_from_fqn
from verl.workers.rollout.vllm_rollout import ServerAdapter

from reshard import InputError, SystemError
from reshard.verl._actor import Named, Weights
from reshard.verl._rollout import Rollout
from reshard.verl._route import WRITES, Order
from reshard.verl._settings import KEY
from reshard.verl._standalone import Incoming
from reshard.vllm import WorkerExtension
from reshard.vllm._controls import STEP
from reshard.vllm._replica import failure_in

EXTENSION = "reshard.verl.vllm.WorkerExtension"

# With any of these arguments, vLLM's workers refuse levels 2 and 3: see reshard.vllm._model.
_OBSTACLES = {
    "enable_lora": "hides the base weights from the loader",
    "enable_eplb": "moves experts between updates",
    "cpu_offload_gb": "moves parameters",
    "offload_group_size": "moves parameters",
}


@cache
def _why_unsupported() -> str | None:
    """verl runs its workers and the engine with the same packages, so this process's vLLM is the engine's."""
    why = f"reshard supports vLLM 0.35, and this is {vllm.__version__}"
    if tuple(map(int, re.findall(r"\d+", vllm.__version__)[:2])) < (0, 35):
        return why
    try:
        importlib.import_module("reshard.vllm._model")
    except ImportError as error:
        return f"{why}: {error}"
    return None


def _heed_answers(server: Any, heed: bool) -> None:
    """Runs in verl's server actor, which drops what vLLM answers. While we `heed`, a failure is raised there."""
    engine = server.engine
    for name in ("reset_prefix_cache", "collective_rpc"):
        vars(engine).pop(name, None)
    flush, call_workers = engine.reset_prefix_cache, engine.collective_rpc

    async def flush_or_raise(*args: Any, **kwargs: Any) -> bool:
        if await flush(*args, **kwargs) is False:  # Old releases give no answer.
            raise SystemError("vLLM could not flush its prefix cache, which is of the old weights")
        return True

    async def call_or_raise(method: Any, *args: Any, **kwargs: Any) -> Any:
        replies = await call_workers(method, *args, **kwargs)
        if method == STEP and (failure := failure_in(replies)):
            is_spoilt = kwargs["args"][0] == "audit" and failure.kind == SystemError.__name__
            is_torn = is_spoilt or any(reply["is_torn"] for reply in replies)
            raise failure.error("; vLLM's weights are incomplete until an update succeeds" if is_torn else "")
        return replies

    if heed:
        engine.reset_prefix_cache, engine.collective_rpc = flush_or_raise, call_or_raise


class VllmRollout(Rollout, ServerAdapter):  # type: ignore[misc, unused-ignore]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        for name in "audit", "staged":
            if getattr(self._settings, name) and self.config.data_parallel_size > 1:
                raise InputError(f"{KEY}.{name} cannot be had: a data-parallel vLLM tells only of its first engine")

    async def _server(self) -> Any:
        return self.server_handle if self._ensure_server_handle() else None

    def _is_at_level_1(self, weights: Weights | Incoming) -> bool:
        if why := self._why_no_shards():
            self._step_down(1, why)
        return bool(why) or self._settings.level == 1

    def _why_no_shards(self) -> str | None:
        extension = self._launch.get("worker_extension_cls")
        if not (extension and issubclass(load_class_from_fqn(extension), WorkerExtension)):
            return f"rollout.engine_kwargs.vllm.worker_extension_cls is not {EXTENSION}"
        # They become flags, which vLLM takes in either spelling.
        arguments = {name.replace("-", "_"): value for name, value in self._launch.items()}
        for name, effect in _OBSTACLES.items():
            if arguments.get(name):
                return f"rollout.engine_kwargs.vllm.{name} is set, which {effect}"
        if (arguments.get("load_format") or self.config.load_format) == "ipc_cache":
            return "vLLM's weights are from a cache, which other processes share"
        if "humming" in (arguments.get("linear_backend"), arguments.get("moe_backend")):
            return "Humming kernels repack a layer only once"
        return _why_unsupported()

    async def _update_in_groups(self, weights: Iterator[Named], global_steps: int | None, **kwargs: Any) -> None:
        async with self._heeding_answers():  # verl makes one call for each bucket, and flushes once.
            await self._stock_update(weights, global_steps, **kwargs)

    async def _carry_out(self, order: Order, global_steps: int | None) -> None:
        if not self._ensure_server_handle():
            return
        settings = replace(order.route.settings(self._level, self._settings.options), world_size=self._replica_size)
        argument = json.dumps((global_steps or 0) if order.step == "swap" else asdict(settings))
        async with self._heeding_answers():
            if order.step == "swap" and self.config.free_cache_engine:
                # verl has dropped the weights along with the KV cache, so a swap of only the changes will not do.
                await self._execute_method(STEP, args=("forget",))
            await self._execute_method(STEP, args=(order.step, argument))
            if order.step in WRITES:
                await self.server_handle.clear_kv_cache.remote()
        if order.step in WRITES and global_steps is not None:
            await self.server_handle.set_global_steps.remote(global_steps)

    @contextlib.asynccontextmanager
    async def _heeding_answers(self) -> AsyncIterator[None]:
        if not self._ensure_server_handle():
            yield
            return
        await self.server_handle.__ray_call__.remote(_heed_answers, True)
        try:
            yield
        finally:
            await self.server_handle.__ray_call__.remote(_heed_answers, False)
