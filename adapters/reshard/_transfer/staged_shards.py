"""Holds a staged copy of an engine's shards. What a swap writes of them is decided in api/staging/shard_swap.h."""

from collections.abc import Sequence
from contextlib import closing

import torch

from reshard._core import Addresses, ShardSwap, write_counts
from reshard._layout import Buffer
from reshard._transfer.memory.exporter import TensorExporter, moved
from reshard._transfer.memory.guard import Guard
from reshard._utils.cuda import finish, gpu_among, stream_handle


class StagedShards:
    def __init__(self, buffers: Sequence[Buffer], only: frozenset[str] | None) -> None:
        self.buffers = buffers
        self._swap = ShardSwap(buffers, None if only is None else list(only))
        self._ranges = self._swap.ranges()
        used = {place for place, _, _ in self._ranges}
        self.memory = [host_memory(one.shape, one.dtype, place in used) for place, one in enumerate(buffers)]
        for buffer, memory in zip(buffers, self.memory, strict=True):
            if not buffer.pieces:  # It is all padding, which an update of only some tensors may leave out.
                memory.zero_()
        self._gpu: int | None = None  # That of the deltas, and of the exporter of the weights that they compare.
        self._exporter = self._exporter_on(None)
        self._compared: tuple[list[torch.Tensor], bytes] | None = None  # With the counts of the writes to them.
        self._live: tuple[bytes, Addresses, int | None] | None = None  # With their fingerprints and their GPU.

    def use_deltas(self, gpu: int | None) -> bool:
        """Returns whether it can."""
        if not self._swap.uses_deltas:
            self._swap.use_deltas(self._exporter_on(None).lend(Guard(self.memory)), gpu)
            self._gpu, self._exporter = gpu, self._exporter_on(gpu)
        return self._swap.uses_deltas

    def compare(self, weights: Sequence[torch.Tensor | None]) -> None:
        shown = {place: tensor for place, tensor in enumerate(weights) if tensor is not None}
        is_whole = len(shown) == len(weights)
        exporter = self._exporter if is_whole else TensorExporter(self.buffers, list(shown), self._gpu)
        with closing(Guard(shown.values())) as guard:
            compared = guard.tensors, write_counts(guard.tensors)
            self._swap.compare(exporter.lend(guard))
            self._compared = compared

    def forget_changes(self) -> None:
        self._compared = None

    def check(self, guard: Guard) -> None:
        """Raises InputError unless the engine's tensors can be written."""
        if not self._live or len(guard.tensors) != len(self.buffers) or moved(self._live[0], guard.fingerprints):
            gpu = gpu_among(guard.tensors)
            addresses = self._exporter_on(gpu).lend(guard)
            self._swap.check(addresses)
            self._live = guard.fingerprints, addresses, gpu

    def write(self, tensors: Sequence[torch.Tensor]) -> None:
        """Makes the tensors that were checked equal to what is staged."""
        assert self._live
        (_, addresses, gpu), compared, self._compared = self._live, self._compared, None
        is_as_compared = compared and write_counts(compared[0]) == compared[1] and gpu in (None, self._gpu)
        if not (is_as_compared and self._write_changes(addresses)):
            copy_all(self._ranges_of(tensors), self._ranges_of(self.memory), gpu)

    def _write_changes(self, live: Addresses) -> bool:
        return self._swap.write_changes(live, stream_handle(self._gpu))

    def _exporter_on(self, gpu: int | None) -> TensorExporter:
        return TensorExporter(self.buffers, range(len(self.buffers)), gpu)

    @torch.inference_mode()
    def _ranges_of(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        parts = ((tensors[place], begin, end) for place, begin, end in self._ranges)
        return [one if end - begin == one.numel() else one.view(-1)[begin:end] for one, begin, end in parts]


@torch.inference_mode(False)
def host_memory(shape: Sequence[int], dtype: torch.dtype, is_used: bool) -> torch.Tensor:
    """Memory that is never written takes no pages, unless it is pinned."""
    return torch.empty(tuple(shape), dtype=dtype, device="cpu", pin_memory=is_used and torch.cuda.is_initialized())


@torch.inference_mode()  # An engine may have made its tensors in it.
def copy_all(targets: list[torch.Tensor], sources: list[torch.Tensor], gpu: int | None) -> None:
    """Returns when the bytes have landed. `gpu` is that of any of the targets."""
    if targets:
        torch._foreach_copy_(targets, sources, non_blocking=gpu is not None)
        finish(gpu)
