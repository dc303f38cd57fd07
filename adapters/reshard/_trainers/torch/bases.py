"""Tells whether the matrices under a model's adapters have changed, from a grid of each one's values."""

import math
from collections.abc import Hashable

import torch

from reshard._layout import Piece, row_major
from reshard._utils.cuda import is_asleep
from reshard._utils.tensors import why_freed

GRID = 32  # Values along each side.


class BaseSamples:
    """It keeps values and not addresses, so a matrix may be offloaded or gathered in between."""

    def __init__(self) -> None:
        self._first: dict[Hashable, torch.Tensor] = {}

    def has_changed(self, piece: Piece, tensor: torch.Tensor) -> bool:
        """Since it was first seen, and by more than the rounding of a cast, or of merging and unmerging."""
        sides = tuple(map(len, piece.box))
        if 0 in sides or tensor.is_meta or not tensor.numel() or why_freed(tensor, tensor.numel()) or is_asleep(tensor):
            return False
        start = int(tensor.storage_offset()) + piece.offset
        view = tensor.detach().as_strided(sides, piece.strides or row_major(sides), start)
        grid = view[tuple(slice(None, None, math.ceil(side / GRID)) for side in sides)].to("cpu", copy=True)
        first = self._first.setdefault((piece.name, *piece.box), grid)
        roundings = [torch.finfo(one.dtype).eps / 2 for one in (first, grid) if one.is_floating_point()]
        return bool((grid.float() - first.float()).norm() > max([1e-5, *roundings]) * first.float().norm())
