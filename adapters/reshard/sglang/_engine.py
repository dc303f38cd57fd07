"""The routes of an `sglang.Engine`, in this process or in a Ray actor.

Its own methods cannot pause it, set a version or give each rank its payload, so these ask its tokenizer manager, as the
HTTP routes do.
"""

import asyncio
import time
from abc import abstractmethod
from concurrent.futures import Future, wait
from functools import partial
from typing import Any

from reshard import InputError, SystemError
from reshard._control.actors import call_actor, engine_in
from reshard._control.client import naming_timeout
from reshard._control.store_group import own_rank
from reshard._utils.deadline import POLL_SECONDS, fulfil, in_background
from reshard.sglang import _releases
from reshard.sglang._arguments import ARGUMENTS
from reshard.sglang._routes import Routes
from reshard.sglang._whole.shared_memory import surroundings


class ObjectRoutes(Routes):
    def call(self, route: str, timeout: float, **fields: Any) -> dict[str, Any]:
        with naming_timeout(self, route, timeout):
            reply = self._run(route, fields, timeout)
        if not reply.get("success", True):
            raise SystemError(f"{self} failed {route}: {reply['message']}")
        return reply

    def has(self, route: str, timeout: float) -> bool:
        return route == "ready" or bool(self.call("has_route", timeout, name=route)["found"])

    def is_ready(self, timeout: float) -> bool:
        return bool(self.call("ready", timeout)["ready"])

    @abstractmethod
    def _run(self, route: str, fields: dict[str, Any], timeout: float) -> dict[str, Any]:
        """Raises TimeoutError after `timeout`."""


class LocalRoutes(ObjectRoutes):
    def __init__(self, engine: Any) -> None:
        if not _is_engine(engine):
            raise InputError(
                f"expected a Server, a URL, a Ray actor or the sglang.Engine of node 0, got {type(engine).__name__}"
            )
        super().__init__("the sglang.Engine", f"engine {id(engine)} of rank {own_rank()}")
        self._engine = engine

    def shares_memory(self, timeout: float) -> bool:
        return True

    def needs_this_thread(self) -> bool:
        return asyncio._get_running_loop() is not None

    def _run(self, route: str, fields: dict[str, Any], timeout: float) -> dict[str, Any]:
        if self.needs_this_thread():
            raise InputError("an update of an sglang.Engine would block this event loop: call it by asyncio.to_thread")
        return _run(self._engine, _loop_of(self._engine), route, fields, timeout)


class ActorRoutes(ObjectRoutes):
    def __init__(self, handle: Any) -> None:
        super().__init__(f"SGLang in {handle!r}", repr(handle))  # That has the actor's class and id.
        self._handle = handle

    def shares_memory(self, timeout: float) -> bool:
        return bool(self.call("surroundings", timeout)["surroundings"] == surroundings())

    def _run(self, route: str, fields: dict[str, Any], timeout: float) -> dict[str, Any]:
        return dict(call_actor(self._handle, str(self), partial(_start, route, fields, timeout), timeout))


def _is_engine(value: Any) -> bool:
    kinds = {(kind.__module__, kind.__name__) for kind in type(value).__mro__}
    return ("sglang.srt.entrypoints.engine", "Engine") in kinds and value.tokenizer_manager is not None


def _start(route: str, fields: dict[str, Any], timeout: float, actor: Any) -> Future[dict[str, Any]]:
    engine = engine_in(actor, _is_engine, "the sglang.Engine of node 0")
    run = partial(_run, engine, _loop_of(engine), route, fields, timeout)
    if asyncio._get_running_loop() is not None:
        return in_background(run, daemon=True)
    future: Future[dict[str, Any]] = Future()
    fulfil(future, run)  # On the actor's own thread, and so between its calls to generate.
    return future


def _loop_of(engine: Any) -> asyncio.AbstractEventLoop:
    """All answers come through one task, in the first loop that has used the engine."""
    loop: asyncio.AbstractEventLoop = engine.tokenizer_manager.event_loop or asyncio._get_running_loop() or engine.loop
    return loop


def _run(
    engine: Any, loop: asyncio.AbstractEventLoop, route: str, fields: dict[str, Any], timeout: float
) -> dict[str, Any]:
    """A thread that is in `generate` runs the loop only until its request ends, so this one may have to take over."""
    deadline = time.monotonic() + timeout
    future = asyncio.run_coroutine_threadsafe(_answer(engine.tokenizer_manager, route, fields), loop)
    while not future.done():
        if (left := deadline - time.monotonic()) <= 0:
            future.cancel()
            raise TimeoutError
        if loop.is_running():
            wait([future], POLL_SECONDS)
        else:
            loop.run_until_complete(asyncio.wait([asyncio.wrap_future(future, loop=loop)], timeout=left))
    return future.result()


async def _answer(manager: Any, route: str, fields: dict[str, Any]) -> dict[str, Any]:
    from sglang.srt.managers import io_struct

    match route:
        case "surroundings":
            return {"surroundings": surroundings()}
        case "has_route":
            return {"found": hasattr(manager, fields["name"])}
        case "ready":
            return {"ready": not manager.is_pause}
        case "model_info":
            return {"weight_version": _releases.weight_version(manager)}
        case "server_info":
            state = (await manager.get_internal_state())[0]
            return {name: state[name] for name in ARGUMENTS if name in state} | {"version": _releases.installed()}
        case "flush_cache":
            reply = await manager.flush_cache()
            return {"success": reply.success, "message": reply.message or "requests are running or waiting"}
    request = getattr(io_struct, route.title().replace("_", "") + "ReqInput")(**fields)
    if route == "update_weight_version":
        await _releases.set_weight_version(manager, request)
        return {}
    outcome = await getattr(manager, route)(request)
    return {"success": outcome[0], "message": outcome[1]} if isinstance(outcome, tuple) else {}
