"""Where a module's GPU work goes."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel

from reshard._utils.cuda import gpu_among, gpu_at


def gpu_of(model: torch.nn.Module) -> int | None:
    """FSDP knows it even while the parameters are offloaded."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            return gpu_at(module._get_fsdp_state()._device)
        if isinstance(module, FullyShardedDataParallel) and module.compute_device is not None:
            return gpu_at(module.compute_device)
    return gpu_among(chain(model.parameters(), model.buffers()))


def stream_holders(wrapped: Iterable[Any]) -> Iterator[object]:
    """The objects in which FSDP keeps its side streams. A root makes them in its first forward, for all below."""
    for module in wrapped:
        state = module._get_fsdp_state() if isinstance(module, FSDPModule) else module
        if state._is_root:
            yield getattr(state, "_comm_ctx", state)
