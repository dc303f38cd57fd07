from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from reshard._errors import InputError
from reshard._trainers.megatron.offload import is_freed


def data_parallel_of(modules: Sequence[nn.Module]) -> list["DataParallel"]:
    """Among a chunk's wrappers. If it was given without them, the hook of overlap_param_gather still leads there."""
    *wrappers, chunk = modules
    cells = (cell for hook in chunk._forward_pre_hooks.values() for cell in getattr(hook, "__closure__", None) or ())
    hooked = [cell.cell_contents for cell in cells if isinstance(cell.cell_contents, nn.Module)]
    found = [one for one in wrappers if _is_parallel(one)] or [one for one in hooked if hasattr(one, "bucket_groups")]
    return [DataParallel(wrapper) for wrapper in found]


def _is_parallel(wrapper: nn.Module) -> bool:
    return "ddp_config" in vars(wrapper) or "FullySharded" in type(wrapper).__name__


class DataParallel:
    """Megatron's DDP. With the distributed optimizer, the parameters are views of its flat buffers."""

    def __init__(self, wrapper: Any) -> None:
        self._wrapper = wrapper

    def flat_buffers(self) -> list[Any]:
        buffers = (*self._wrapper.buffers, *self._wrapper.expert_parallel_buffers)
        return [buffer for buffer in buffers if buffer.param_data is not None]

    def quiet_buffers(self) -> list[Any]:
        """Those that a forward pass does not write. With overlap_param_gather, it gathers the same values again."""
        if self._wrapper.ddp_config.overlap_param_gather:
            return []
        return [buffer for buffer in self.flat_buffers() if not is_freed(buffer.param_data)]

    def bucket_groups(self) -> list[Any]:
        return [*self._wrapper.bucket_groups, *self._wrapper.expert_parallel_bucket_groups]

    def finish_gather(self) -> None:
        """With overlap_param_gather, a step updates only this rank's part of a buffer until the next forward pass."""
        wrapper = self._wrapper
        if not hasattr(wrapper, "bucket_groups"):
            raise InputError(
                f"the model is wrapped in {type(wrapper).__name__}; of Megatron's wrappers for data parallelism, "
                "reshard reads only DistributedDataParallel"
            )
        if not wrapper.ddp_config.overlap_param_gather:
            return
        groups = self.bucket_groups()
        undispatched = [group for group in groups if not group.param_gather_dispatched]
        if not any(is_freed(flat.param_data) for flat in self.flat_buffers()):
            with torch.no_grad():
                wrapper.start_param_sync(force_sync=True)
            # Leave the next forward pass its own gather: the optimizer may yet step before it.
            for group in undispatched:
                group.param_gather_dispatched = False
        elif any(group.intra_distributed_optimizer_instance_size > 1 for group in undispatched) or any(
            group.param_gather_handle is not None for group in groups
        ):
            raise InputError(
                "the parameters were offloaded before overlap_param_gather had gathered them, so the host's copy may "
                "be stale; call start_param_sync(force_sync=True) on every chunk before offloading"
            )
