import itertools
import json
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from reshard._errors import PeerError
from reshard.vllm._failure import as_text, from_text

_numbers = itertools.count()


def is_first_rank() -> bool:
    return not dist.is_initialized() or dist.get_rank() == 0


def on_first_rank(work: Callable[[], Any], timeout: float) -> Any:
    """Trainer rank 0 does the work. Every rank gets its result, by way of JSON, or its error.

    It goes through the job's store, so it needs no device and leaves the order of collectives alone.
    """
    key = f"reshard/vllm/{next(_numbers)}"
    others = dist.get_world_size() - 1 if dist.is_initialized() else 0
    store: Any = dist.distributed_c10d._get_default_store() if others else None
    cause = None
    if is_first_rank():
        try:
            verdict = {"result": work()}
        except Exception as error:
            verdict, cause = {"failure": as_text(error)}, error
        if store is not None:
            store.set(key, json.dumps(verdict))
            # The store may end with this process.
            _wait(store, [f"{key}/{rank + 1}" for rank in range(others)], timeout, "another trainer rank")
            for name in (key, *(f"{key}/{rank + 1}" for rank in range(others))):
                store.delete_key(name)
    else:
        _wait(store, [key], timeout, "trainer rank 0")
        verdict = json.loads(store.get(key))
        store.set(f"{key}/{dist.get_rank()}", "")
    if "failure" in verdict:
        raise from_text(verdict["failure"]) from cause
    return verdict["result"]


def _wait(store: Any, keys: list[str], timeout: float, who: str) -> None:
    try:
        store.wait(keys, timedelta(seconds=timeout))
    except RuntimeError as error:
        raise PeerError(f"{who} is gone, or did not take part in the update within {timeout:g} s") from error
