import math
from collections.abc import Sequence

import torch

from reshard._endpoints import Group
from reshard._layout import Shape


class GroupViews:
    """A group over `memory`. It is made again only if a loader has changed a view in place, as with `squeeze_`."""

    def __init__(
        self, memory: torch.Tensor, contents: Sequence[tuple[str, torch.dtype, Shape]], offsets: Sequence[int]
    ) -> None:
        self._memory = memory
        self._contents = contents
        self._offsets = tuple(offsets)
        self._group: Group | None = None
        self._changes = 0

    def current(self) -> Group:
        if self._group is None or self._group.flat._version != self._changes:
            self._group = self._make()
            self._changes = self._group.flat._version
        return self._group

    @torch.inference_mode(False)
    def _make(self) -> Group:
        # A tensor that was made in inference mode does not count its changes.
        flat = torch.empty(0, dtype=torch.uint8, device=self._memory.device)
        flat.set_(self._memory.untyped_storage(), self._memory.storage_offset(), self._memory.shape, (1,))
        typed = {dtype: flat.view(dtype) for dtype in {dtype for _, dtype, _ in self._contents}}
        tensors = []
        for (name, dtype, shape), offset in zip(self._contents, self._offsets, strict=True):
            start = offset // dtype.itemsize
            tensors.append((name, typed[dtype][start : start + math.prod(shape)].view(shape)))
        return Group(flat, tuple(tensors), self._offsets)
