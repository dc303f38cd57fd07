"""Runs in verl's server actor for SGLang."""

from collections.abc import Awaitable, Callable
from typing import Any

_MENDED = "_reshard_mended"


def mend(server: Any) -> None:
    """Makes /server_info work, and lets a failed update be repeated."""
    from sglang.srt.entrypoints.http_server import get_global_state

    if vars(server).get(_MENDED):
        return
    vars(server)[_MENDED] = True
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
