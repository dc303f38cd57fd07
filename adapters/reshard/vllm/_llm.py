"""The controls of a vllm.LLM or an AsyncLLM.

Each call is a function of the engine, which can also be sent to another process. For an AsyncLLM it gives an awaitable.
"""

import asyncio
import contextlib
import inspect
from abc import abstractmethod
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from functools import partial
from operator import methodcaller
from typing import Any

from reshard._errors import InputError, PeerError
from reshard._utils.deadline import in_background
from reshard.vllm._controls import Controls
from reshard.vllm._worker import STEP

Call = Callable[[Any], Any]


class EngineObject(Controls):
    def call_workers(self, step: str, argument: str) -> list[Any]:
        call = methodcaller("collective_rpc", STEP, args=(argument,))
        return list(self._call(f"the step {step}", call, self._seconds_for(step)))

    def world_size(self) -> int:
        return int(self._ask("get_world_size", _world_size))

    def is_sleeping(self) -> bool:
        return bool(self._ask("is_sleeping", partial(_on_core, "is_sleeping")))

    def wake_up(self, tag: str) -> None:
        self._ask("wake_up", methodcaller("wake_up", [tag]))

    def pause(self, mode: str, clear_cache: bool) -> None:
        self._ask("the pause", partial(_pause, mode, clear_cache))

    def flush(self) -> bool:
        self._ask("reset_encoder_cache", partial(_on_core, "reset_encoder_cache"))
        call = methodcaller("reset_prefix_cache", reset_running_requests=True, reset_connector=True)
        return bool(self._ask("reset_prefix_cache", call))

    def version(self) -> str | None:
        version = self._ask("get_weight_version", _version)
        return None if version is None else str(version)

    def set_version(self, version: str) -> None:
        self._ask("update_weight_version", methodcaller("update_weight_version", version))

    def _ask(self, what: str, call: Call) -> Any:
        return self._call(what, call, self._timeout)

    def _call(self, what: str, call: Call, seconds: float) -> Any:
        try:
            return self._run(call, seconds)
        except TimeoutError:
            raise PeerError(f"{self} did not answer {what} within {seconds:g} s") from None

    @abstractmethod
    def _run(self, call: Call, seconds: float) -> Any:
        """Raises TimeoutError after `seconds`."""


class Local(EngineObject):
    """An engine whose object is in this process."""

    def __init__(self, engine: Any, timeout: float) -> None:
        super().__init__("the AsyncLLM" if is_async(engine) else "the vllm.LLM", timeout)
        self._engine = engine
        self.has_own_core = is_async(engine) or _core_in_process(engine) is None
        self.is_in_process = not self.has_own_core and _world_size(engine) == 1

    def needs_this_thread(self) -> bool:
        return is_async(self._engine) and _running_loop() is not None and _running_loop() is _loop_of(self._engine)

    def _run(self, call: Call, seconds: float) -> Any:
        # vLLM waits for ever, so a call that is late is left behind.
        engine = self._engine
        future = submit(call, engine) if is_async(engine) else in_background(partial(run, call, engine), daemon=True)
        if not wait([future], seconds).done:
            raise TimeoutError
        return future.result()


def is_engine(value: Any) -> bool:
    return any(
        kind.__module__.startswith("vllm.") and kind.__name__ in ("LLM", "AsyncLLM") for kind in type(value).__mro__
    )


def is_async(engine: Any) -> bool:
    return not hasattr(engine, "llm_engine")


def is_launched_externally(engine: Any) -> bool:
    return bool(_parallel_config(engine).distributed_executor_backend == "external_launcher")


def run(call: Call, llm: Any) -> Any:
    with _noting_death():
        return call(llm)


def submit(call: Call, engine: Any) -> Future[Any]:
    """Starts a call on an AsyncLLM's own event loop, from any thread."""

    async def answer() -> Any:
        with _noting_death():
            result = call(engine)
            return await result if inspect.isawaitable(result) else result

    loop = _loop_of(engine) or _running_loop()
    if loop is None or not loop.is_running():
        raise InputError(
            "the AsyncLLM has no event loop that is running; make it inside one, and keep that running, as with "
            "`await asyncio.to_thread(updater.update, version)`"
        )
    return asyncio.run_coroutine_threadsafe(answer(), loop)


@contextlib.contextmanager
def _noting_death() -> Iterator[None]:
    from vllm.v1.engine.exceptions import EngineDeadError

    try:
        yield
    except EngineDeadError as error:
        raise PeerError(f"vLLM's engine has died: {error}") from error


def _running_loop() -> asyncio.AbstractEventLoop | None:
    with contextlib.suppress(RuntimeError):
        return asyncio.get_running_loop()
    return None


def _loop_of(engine: Any) -> asyncio.AbstractEventLoop | None:
    """The answers to all of an AsyncLLM's calls come through one task, in the first loop that has used it."""
    task: asyncio.Task[None] | None = engine.engine_core.resources.output_queue_task
    return task.get_loop() if task else None


def _core_in_process(llm: Any) -> Any:
    return getattr(llm.llm_engine.engine_core, "engine_core", None)


def _parallel_config(engine: Any) -> Any:
    return getattr(engine, "llm_engine", engine).vllm_config.parallel_config


def _on_core(method: str, engine: Any) -> Any:
    """For the methods that a vllm.LLM does not pass on."""
    return getattr(getattr(engine, "llm_engine", engine), method)()


def _world_size(engine: Any) -> int:
    return 1 if is_launched_externally(engine) else int(_parallel_config(engine).world_size_across_dp)


def _version(engine: Any) -> Any:
    return engine.get_weight_version() if hasattr(engine, "get_weight_version") else None


def _pause(mode: str, clear_cache: bool, engine: Any) -> Any:
    if is_async(engine):
        return engine.pause_generation(mode=mode, clear_cache=clear_cache)
    if not clear_cache:
        return engine.sleep(level=0, mode=mode)
    # A vllm.LLM clears its cache only if it also puts its weights to sleep, so its core is asked.
    if (core := _core_in_process(engine)) is not None:
        core.pause_scheduler(mode, clear_cache)
    else:
        engine.llm_engine.engine_core.call_utility("pause_scheduler", mode, clear_cache)
    return engine.reset_mm_cache()  # The core has emptied its half of that cache.
