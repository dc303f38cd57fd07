"""What a tensor without memory would hold, had the traced code been given real ones."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import torch

from reshard._layout import Box, Shape, row_major, whole
from reshard._tracing.geometry import Axis, Interleave, Region, interleave_of, intersect, overlay, regions


class Block(NamedTuple):
    """Elements of the offered tensor `source`, in a box of a storage. With no source they are zeros."""

    region: Region
    source: str | None = None
    casts: tuple[torch.dtype, ...] = ()  # The types that they have had, from the source's to the storage's.
    operations: tuple[tuple[Any, ...], ...] = ()  # Elementwise operators since the source, each with its arguments.


@dataclass(eq=False, slots=True)
class Contents:
    """One storage, seen as a row-major array."""

    shape: Shape
    dtype: torch.dtype
    blocks: list[Block] = field(default_factory=list)  # Later ones hide earlier ones.
    sources: set[str] = field(default_factory=set)  # Every offered tensor that it depends on.
    fallback_reason: str | None = None  # Why the blocks tell only where it was written, and not with what.
    is_parameter: bool = False
    interleave: Interleave | None = None  # With one, `shape` has an axis more than it was made with.

    @staticmethod
    def of_source(name: str, shape: Shape, dtype: torch.dtype) -> "Contents":
        block = Block(Region(whole(shape), 0, row_major(shape)), name, (dtype,))
        return Contents(shape, dtype, [block], {name})

    def visible(self) -> tuple[list[Block], tuple[Box, ...]]:
        """The blocks as far as they show, and the boxes that nothing has written."""
        shown, holes = overlay(whole(self.shape), tuple(block.region.box for block in self.blocks))
        blocks = []
        for index, box in shown:
            block = self.blocks[index]
            blocks.append(block if box == block.region.box else block._replace(region=block.region.part(box)))
        return blocks, holes

    def fill(self, view: torch.Tensor) -> None:
        axes = tuple(Axis(size, stride, 0) for size, stride in zip(view.shape, view.stride(), strict=True))
        self.blocks += map(Block, regions(self.shape, int(view.storage_offset()), axes))

    def copy(self, view: torch.Tensor, other: "Contents", other_view: torch.Tensor) -> int:
        """Records view.copy_(other_view), for equal shapes. Returns how many of the elements had been written."""
        elements = 0
        for block, start, first, axes in list(other._read(other_view, view)):
            casts = block.casts if block.casts[-1:] == (self.dtype,) else (*block.casts, self.dtype)
            if not (self.is_parameter or self.interleave) and (interleave := interleave_of(self.shape, axes)):
                self._split(interleave)
            for box, offset, strides in regions(self.shape, start, axes):
                self.blocks.append(Block(Region(box, first + offset, strides), block.source, casts, block.operations))
            elements += prod([axis.size for axis in axes])
        return elements

    def shown_by(self, view: torch.Tensor) -> tuple[list[Block], bool]:
        """Returns the blocks as boxes of `view`, which may have steps, and whether they cover it."""
        dense, shape = self, tuple(view.shape)
        if self.interleave or shape != self.shape or not view.is_contiguous():
            dense = Contents(shape, self.dtype)
            dense.copy(_dense(shape), self, view)
        blocks, holes = dense.visible()
        if interleave := dense.interleave:
            blocks = [block._replace(region=part) for block in blocks for part in interleave.joined(block.region)]
        return blocks, not holes

    def _split(self, interleave: Interleave) -> None:
        strides, shape, blocks = row_major(self.shape), interleave.split(self.shape), []
        for block in self.blocks:
            box, first, steps = block.region
            start = sum(side.start * stride for side, stride in zip(box, strides, strict=True))
            for part in regions(shape, start, tuple(map(Axis, map(len, box), strides, steps))):
                blocks.append(block._replace(region=part._replace(offset=first + part.offset)))
        self.shape, self.blocks, self.interleave = shape, blocks, interleave

    def _read(self, view: torch.Tensor, target: torch.Tensor) -> Iterator[tuple[Block, int, int, tuple[Axis, ...]]]:
        """Yields each block under `view`, where its part begins in the target and in the source, and the loops."""
        offset, start = int(view.storage_offset()), int(target.storage_offset())
        if len(self.blocks) == 1 and self.blocks[0].region == (whole(self.shape), 0, row_major(self.shape)):
            # Nearly every read is of a source itself, whose elements are numbered as the storage's are.
            yield self.blocks[0], start, offset, tuple(map(Axis, view.shape, target.stride(), view.stride()))
            return
        blocks, _ = self.visible()
        for read in regions(self.shape, offset, tuple(map(Axis, view.shape, view.stride(), target.stride()))):
            for block in blocks:
                if (box := intersect(read.box, block.region.box)) is not None:
                    axes = tuple(map(Axis, map(len, box), read.strides, block.region.strides))
                    yield block, start + read.part(box).offset, block.region.part(box).offset, axes


@lru_cache(maxsize=256)
def _dense(shape: Shape) -> torch.Tensor:
    return torch.empty(shape, device="meta")
