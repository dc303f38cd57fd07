"""The hook by which SGLang's ranks take requests: a custom weight loader."""

from collections.abc import Sequence
from concurrent.futures import Future
from functools import partial

import torch

from reshard._engines import EngineWorker
from reshard._utils.deadline import in_background
from reshard._utils.log import log
from reshard.sglang._adapter import SglangAdapter
from reshard.sglang._loader_call import LoaderCall

# These last from one call to the next. A rank is a process, and has one model at a time.
_workers: dict[torch.nn.Module, EngineWorker] = {}
_started: dict[str, Future[None]] = {}


def load_weights(model: torch.nn.Module, named_tensors: Sequence[tuple[str, torch.Tensor]]) -> None:
    """For SGLang to call, once --custom-weight-loader names it. It never raises, which would kill the server."""
    try:
        call, wait = LoaderCall.decode(named_tensors[0][0])
        if not wait:
            _started.clear()
            _started[call.key] = in_background(partial(_answer, model, call), daemon=True)
        elif call.key in _started:
            _started.pop(call.key).result()
        else:
            _answer(model, call)
    except Exception:
        log.exception("Could not carry out or answer a request. Only reshard.sglang.Updater should send them.")


def _answer(model: torch.nn.Module, call: LoaderCall) -> None:
    if model not in _workers:
        while _workers:
            _workers.popitem()[1].close()
        _workers[model] = EngineWorker(partial(SglangAdapter, model, in_session=call.in_session))
    reply = _workers[model].handle(call.request)
    if reply.failure:
        log.error("The step %s failed: %s", call.request.step, reply.failure.message)
    call.answer(torch.distributed.get_rank(), reply)
