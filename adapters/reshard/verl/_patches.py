"""Everything that the plug-in changes in verl.

All of a job's processes import the plug-in, vLLM's workers too. So each change waits until its process imports the
module that it is for, and none brings verl's training stack to a process that has no use for it.
"""

import functools
import importlib.abc
import importlib.machinery
import importlib.util
import logging
import sys
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from reshard._errors import InputError
from reshard._utils.log import log


def install() -> None:
    _show_our_log()
    sys.meta_path.insert(0, _Finder())
    for name, patch in _PATCHES.items():
        if name in sys.modules:
            patch(sys.modules[name])
        else:
            _require(_exists(name), name)


def _show_our_log() -> None:
    """As verl does for its own: the root logger shows only warnings, and in some of its workers nothing."""
    if log.level == logging.NOTSET:
        log.setLevel(logging.INFO)
    if not log.handlers:
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(levelname)s:%(asctime)s:%(name)s: %(message)s"))
        log.addHandler(handler)
        log.propagate = False


def _patch_worker(module: Any) -> None:
    _require(hasattr(module.ActorRolloutRefWorker, "actor_worker_cls"), "ActorRolloutRefWorker.actor_worker_cls")
    _require(hasattr(module.TrainingWorker, "train_mini_batch"), "TrainingWorker.train_mini_batch")
    from reshard.verl._worker import ActorWorker

    module.ActorRolloutRefWorker.actor_worker_cls = ActorWorker


def _patch_checkpoint_engines(module: Any) -> None:
    from verl.utils.ray_utils import auto_await

    from reshard.verl import _manager
    from reshard.verl._settings import BACKEND
    from reshard.verl._standalone import StandaloneEngine

    stock = module.CheckpointEngineManager.update_weights  # It stops all replicas if one fails.

    @functools.wraps(stock)
    async def update_weights(manager: Any, global_steps: int | None = None) -> Any:
        return await (_manager.update_weights if manager.backend == BACKEND else stock)(manager, global_steps)

    module.CheckpointEngineRegistry.register(BACKEND)(StandaloneEngine)
    # Most of verl's trainers do not read `checkpoint_manager_class`, so a subclass would not be used.
    module.CheckpointEngineManager.update_weights = auto_await(update_weights)


def _patch_rollouts(module: Any) -> None:
    """By name, so that only the engine in use is imported."""
    registry = getattr(module, "_ROLLOUT_REGISTRY", {})
    for engine, adapter in ("sglang", "_sglang.SglangRollout"), ("vllm", "_vllm.VllmRollout"):
        _require((engine, "async") in registry, f"the entry for {engine} in _ROLLOUT_REGISTRY")
        registry[engine, "async"] = f"reshard.verl.{adapter}"


_PATCHES: dict[str, Callable[[Any], None]] = {
    "verl.workers.rollout.base": _patch_rollouts,
    "verl.checkpoint_engine": _patch_checkpoint_engines,
    "verl.workers.engine_workers": _patch_worker,
}


def patch_sglang_server(server: Any) -> None:
    """Runs in verl's server actor. It makes /server_info work, and lets a failed update be repeated."""
    from sglang.srt.entrypoints.http_server import get_global_state

    # A replica's further hosts have no manager.
    if vars(server).get("_reshard_is_patched") or server.tokenizer_manager is None:
        return
    server._reshard_is_patched = True
    if not isinstance((state := get_global_state()).scheduler_info, dict):
        state.scheduler_info = {}  # verl puts SGLang's PortArgs here, and the route fails on them.
    # A failed update leaves the weights awake and the KV cache asleep. SGLang dies if either is made so again.
    manager = server.tokenizer_manager
    is_asleep: dict[str, bool] = {}
    manager.release_memory_occupation = _only_changes(manager.release_memory_occupation, is_asleep, True)
    manager.resume_memory_occupation = _only_changes(manager.resume_memory_occupation, is_asleep, False)


def _only_changes(method: Callable[..., Awaitable[Any]], is_asleep: dict[str, bool], sleeps: bool) -> Any:
    from sglang.srt.constants import GPU_MEMORY_ALL_TYPES

    async def call(request: Any, *arguments: Any) -> Any:
        request.tags = [tag for tag in request.tags or GPU_MEMORY_ALL_TYPES if is_asleep.get(tag) != sleeps]
        if not request.tags:
            return None
        if "weights" in request.tags and not sleeps:
            is_asleep.setdefault("kv_cache", True)  # verl never puts the weights alone to sleep.
        is_asleep.update(dict.fromkeys(request.tags, sleeps))
        return await method(request, *arguments)

    return call


def _require(is_there: bool, what: str) -> None:
    if not is_there:
        raise InputError(
            f"reshard's plug-in needs {what}, which this verl lacks; install verl 0.9.1, or leave out reshard.verl"
        )


def _exists(name: str) -> bool:
    """Without importing the packages above it."""
    top, *steps = name.split(".")
    spec = importlib.util.find_spec(top)
    for step in steps:
        spec = spec and importlib.machinery.PathFinder.find_spec(step, spec.submodule_search_locations or [])
    return spec is not None


class _Finder(importlib.abc.MetaPathFinder):
    """Has a module's patch follow its import."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: object = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name not in _PATCHES:
            return None
        others = (finder.find_spec(name, path) for finder in sys.meta_path if not isinstance(finder, _Finder))
        spec: Any = next(filter(None, others))
        execute = spec.loader.exec_module

        def execute_and_patch(module: Any) -> None:
            execute(module)
            _PATCHES[name](module)

        spec.loader.exec_module = execute_and_patch
        return spec  # type: ignore[no-any-return]
