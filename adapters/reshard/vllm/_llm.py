"""The clients of a vllm.LLM or an AsyncLLM, in this process or in a Ray actor.

Each call is a function of the engine, which can also be sent to another process. For an AsyncLLM it gives an awaitable.
"""

import asyncio
import contextlib
import inspect
import time
import weakref
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from functools import partial
from operator import methodcaller
from typing import Any

import torch.distributed as dist

from reshard import InputError, PeerError
from reshard._control.actors import call_actor, engine_in
from reshard._control.client import naming_timeout
from reshard._engines import WorkerRequest
from reshard._utils.deadline import fulfil, in_background
from reshard.vllm._client import VllmClient
from reshard.vllm._worker import STEP

Call = Callable[[Any], Any]

# For each vllm.LLM, the call that a thread still waits for. Two threads that write to its socket break it for good.
_late_calls: weakref.WeakKeyDictionary[Any, Future[Any]] = weakref.WeakKeyDictionary()


class ObjectClient(VllmClient):
    def _get_status(self, request: WorkerRequest) -> tuple[str | None, bool, list[str]]:
        calls = _version, _is_sleeping, _step(request)
        version, is_sleeping, replies = self._ask_in_turn("the status", calls)
        return None if version is None else str(version), bool(is_sleeping), list(replies)

    def _collective_rpc(self, request: WorkerRequest, seconds: float) -> list[str]:
        with naming_timeout(self, f"the step {request.step}", seconds):
            return list(self._run(_step(request), seconds))

    def _get_world_size(self) -> int:
        return int(self._ask("get_world_size", _world_size))

    def _is_sleeping(self) -> bool:
        return bool(self._ask("is_sleeping", _is_sleeping))

    def _wake_up(self, tag: str) -> None:
        self._ask("wake_up", methodcaller("wake_up", [tag]))

    def _pause(self, mode: str, clear_cache: bool) -> None:
        self._ask("the pause", partial(_pause, mode, clear_cache))

    def _reset_caches(self) -> bool:
        reset_prefix_cache = methodcaller("reset_prefix_cache", reset_running_requests=True, reset_connector=True)
        return bool(self._ask_in_turn("the flush", (_reset_encoder_cache, reset_prefix_cache))[-1])

    def _update_version(self, version: str) -> None:
        self._ask("update_weight_version", methodcaller("update_weight_version", version))

    def _ask(self, what: str, call: Call) -> Any:
        with naming_timeout(self, what, self._timeout):
            return self._run(call, self._timeout)

    def _ask_in_turn(self, what: str, calls: Sequence[Call]) -> list[Any]:
        return [self._ask(what, call) for call in calls]

    @abstractmethod
    def _run(self, call: Call, seconds: float) -> Any:
        """Raises TimeoutError after `seconds`."""


class LocalClient(ObjectClient):
    """Of an engine whose object is in this process."""

    def __init__(self, engine: Any, requests: str, timeout: float) -> None:
        super().__init__("the AsyncLLM" if _is_async(engine) else "the vllm.LLM", requests, timeout)
        self._engine = engine
        has_own_core = _is_async(engine) or _core_in_process(engine) is None
        if requests == "wait" and not has_own_core:
            raise InputError('requests="wait" cannot be had, as this vllm.LLM runs none while we wait; use "keep"')
        self._is_in_process = not has_own_core and _world_size(engine) == 1

    def needs_this_thread(self) -> bool:
        loop = asyncio._get_running_loop()
        return loop is not None and _is_async(self._engine) and loop is _loop_of(self._engine)

    def _run(self, call: Call, seconds: float) -> Any:
        # vLLM waits for ever, so a call that is late is left behind.
        engine, deadline = self._engine, time.monotonic() + seconds
        if engine in _late_calls and not wait([_late_calls[engine]], seconds).done:
            raise TimeoutError
        _late_calls.pop(engine, None)
        future = _submit(call, engine) if _is_async(engine) else in_background(partial(_run, call, engine), daemon=True)
        if not wait([future], deadline - time.monotonic()).done:
            if not _is_async(engine):
                _late_calls[engine] = future
            raise TimeoutError
        return future.result()


class ActorClient(ObjectClient):
    """Of a Ray actor that is an engine, or has one as an attribute."""

    def __init__(self, handle: Any, requests: str, timeout: float) -> None:
        super().__init__(f"vLLM in {handle!r}", requests, timeout)  # That has the actor's class and id.
        self._handle = handle

    def _ask_in_turn(self, what: str, calls: Sequence[Call]) -> list[Any]:
        return list(self._ask(what, partial(_in_turn, calls)))

    def _run(self, call: Call, seconds: float) -> Any:
        return call_actor(self._handle, str(self), partial(_start_in_actor, call), seconds)


def is_engine(value: Any) -> bool:
    return any(
        kind.__module__.startswith("vllm.") and kind.__name__ in ("LLM", "AsyncLLM") for kind in type(value).__mro__
    )


def _is_async(engine: Any) -> bool:
    return not hasattr(engine, "llm_engine")


def is_launched_externally(engine: Any) -> bool:
    return bool(_parallel_config(engine).distributed_executor_backend == "external_launcher")


def _start_in_actor(call: Call, actor: Any) -> Future[Any]:
    engine = engine_in(actor, is_engine, "a vllm.LLM or an AsyncLLM")
    if is_launched_externally(engine) and dist.get_world_size() > 1:
        raise InputError("it has only one rank of an engine, under external_launcher; use the executor mp or ray")
    if _is_async(engine):
        return _submit(call, engine)
    future: Future[Any] = Future()
    fulfil(future, partial(_run, call, engine))  # On the actor's own thread, and so between its calls to generate.
    return future


def _run(call: Call, llm: Any) -> Any:
    with _noting_death():
        return call(llm)


def _submit(call: Call, engine: Any) -> Future[Any]:
    """Starts a call on an AsyncLLM's own event loop, from any thread."""

    async def answer() -> Any:
        with _noting_death():
            return await _awaited(call(engine))

    loop = _loop_of(engine) or asyncio._get_running_loop()
    if loop is None or not loop.is_running():
        raise InputError(
            "the AsyncLLM has no event loop that is running; make it inside one, and keep that running, as with "
            "`await asyncio.to_thread(updater.update, version)`"
        )
    return asyncio.run_coroutine_threadsafe(answer(), loop)


async def _awaited(result: Any) -> Any:
    return await result if inspect.isawaitable(result) else result


def _in_turn(calls: Sequence[Call], engine: Any) -> Any:
    """Several calls as one, which saves trips to an actor."""

    async def await_all() -> list[Any]:
        return [await _awaited(call(engine)) for call in calls]

    return await_all() if _is_async(engine) else [call(engine) for call in calls]


@contextlib.contextmanager
def _noting_death() -> Iterator[None]:
    from vllm.v1.engine.exceptions import EngineDeadError

    try:
        yield
    except EngineDeadError as error:
        raise PeerError(f"vLLM's engine has died: {error}") from error


def _loop_of(engine: Any) -> asyncio.AbstractEventLoop | None:
    """The answers to all of an AsyncLLM's calls come through one task, in the first loop that has used it."""
    task: asyncio.Task[None] | None = engine.engine_core.resources.output_queue_task
    return task.get_loop() if task else None


def _core_in_process(llm: Any) -> Any:
    return getattr(llm.llm_engine.engine_core, "engine_core", None)


def _parallel_config(engine: Any) -> Any:
    return getattr(engine, "llm_engine", engine).vllm_config.parallel_config


def _is_sleeping(engine: Any) -> Any:
    return getattr(engine, "llm_engine", engine).is_sleeping()


def _world_size(engine: Any) -> int:
    return 1 if is_launched_externally(engine) else int(_parallel_config(engine).world_size_across_dp)


def _version(engine: Any) -> Any:
    return engine.get_weight_version() if hasattr(engine, "get_weight_version") else None


def _step(request: WorkerRequest) -> Call:
    return methodcaller("collective_rpc", STEP, args=(request.encode(),))


def _reset_encoder_cache(engine: Any) -> Any:
    return getattr(engine, "llm_engine", engine).reset_encoder_cache()


def _pause(mode: str, clear_cache: bool, engine: Any) -> Any:
    if _is_async(engine):
        return engine.pause_generation(mode=mode, clear_cache=clear_cache)
    if not clear_cache:
        return engine.sleep(level=0, mode=mode)
    # A vllm.LLM clears its cache only if it also puts its weights to sleep, so its core is asked.
    if (core := _core_in_process(engine)) is not None:
        core.pause_scheduler(mode, clear_cache)
    else:
        engine.llm_engine.engine_core.call_utility("pause_scheduler", mode, clear_cache)
    return engine.reset_mm_cache()  # The core has emptied its half of that cache.
