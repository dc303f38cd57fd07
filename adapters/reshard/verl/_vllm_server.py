"""Runs in verl's server actor for vLLM, which drops what vLLM answers."""

from typing import Any

from reshard._engines import WeightState, WorkerReply
from reshard._engines.protocol import first_failure
from reshard._errors import SystemError
from reshard.vllm._worker import STEP

_REPLIES = "_reshard_replies"


def check_answers(server: Any) -> None:
    """From now on the server's own methods raise for a failed step or flush."""
    stop_checking(server)
    engine = server.engine
    flush, call_workers = engine.reset_prefix_cache, engine.collective_rpc
    kept = vars(engine)[_REPLIES] = []

    async def flush_or_raise(*args: Any, **kwargs: Any) -> bool:
        if await flush(*args, **kwargs) is False:
            raise SystemError("vLLM could not flush its prefix cache, which is of the old weights")
        return True

    async def call_or_raise(method: Any, *args: Any, **kwargs: Any) -> Any:
        replies = await call_workers(method, *args, **kwargs)
        if method != STEP:
            return replies
        decoded = list(map(WorkerReply.decode, replies))
        if failure := first_failure(decoded):
            is_torn = any(reply.weights is WeightState.INCOMPLETE for reply in decoded)
            raise failure.error("; vLLM's weights are incomplete until an update succeeds" if is_torn else "")
        kept.extend(decoded)
        return replies

    engine.reset_prefix_cache, engine.collective_rpc = flush_or_raise, call_or_raise


def stop_checking(server: Any) -> list[Any]:
    """Returns the workers' replies to our steps."""
    own = vars(server.engine)
    for name in "reset_prefix_cache", "collective_rpc":
        own.pop(name, None)
    return list(own.pop(_REPLIES, ()))
