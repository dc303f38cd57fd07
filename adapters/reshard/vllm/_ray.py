"""The controls of a Ray actor that is an engine, or has one as an attribute."""

from concurrent.futures import Future
from functools import partial
from typing import Any

import torch.distributed as dist

from reshard._control.actors import call_actor, engine_in
from reshard._errors import InputError
from reshard._utils.deadline import fulfil
from reshard.vllm._llm import Call, EngineObject, is_async, is_engine, is_launched_externally, run, submit


class Actor(EngineObject):
    def __init__(self, handle: Any, timeout: float) -> None:
        super().__init__(f"vLLM in {handle!r}", timeout)  # That has the actor's class and id.
        self._handle = handle

    def _run(self, call: Call, seconds: float) -> Any:
        return call_actor(self._handle, str(self), partial(_start, call), seconds)


def _start(call: Call, actor: Any) -> Future[Any]:
    engine = engine_in(actor, is_engine, "a vllm.LLM or an AsyncLLM")
    if is_launched_externally(engine) and dist.get_world_size() > 1:
        raise InputError("it has only one rank of an engine, under external_launcher; use the executor mp or ray")
    if is_async(engine):
        return submit(call, engine)
    future: Future[Any] = Future()
    fulfil(future, partial(run, call, engine))  # On the actor's own thread, and so between its calls to generate.
    return future
