"""Integer geometry: what a strided view covers of a row-major array.

A model repeats a few copies in every layer, so the costly functions remember their answers.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import product
from math import prod
from typing import NamedTuple

from reshard._layout import Box, Shape, row_major

# A copy that needs more boxes than this is cheaper to deliver whole.
MAX_BOXES = 1024
# Parts that alternate element by element are few: gate and up.
_MOST_WAYS = 4


class TooScatteredError(Exception):
    """A view is more than MAX_BOXES boxes."""


class Axis(NamedTuple):
    """One loop of a copy between two arrays: its length, and its stride in each."""

    size: int
    here: int
    there: int


class Region(NamedTuple):
    """A box of one array, and where its elements are in another."""

    box: Box
    offset: int
    strides: tuple[int, ...]

    def part(self, box: Box) -> "Region":
        steps = zip(box, self.box, self.strides, strict=True)
        return Region(
            box, self.offset + sum((new.start - old.start) * stride for new, old, stride in steps), self.strides
        )


class Interleave(NamedTuple):
    """An axis of size n, seen as two of the sizes n / ways and ways. Every second row is then one box."""

    axis: int
    ways: int

    def split(self, shape: Shape) -> Shape:
        return (*shape[: self.axis], shape[self.axis] // self.ways, self.ways, *shape[self.axis + 1 :])

    def joined(self, region: Region) -> list[Region]:
        """Returns a region of the split shape as regions of the first, in whose boxes that axis may have a step."""
        (axis, ways), (box, offset, strides) = self, region
        (outer, inner), (far, near) = box[axis : axis + 2], strides[axis : axis + 2]
        first = outer.start * ways + inner.start
        if len(outer) == 1 or (len(inner) == ways and far == ways * near):
            sides = [(range(first, first + len(outer) * len(inner)), offset, near)]
        else:
            sides = [(range(first + k, outer.stop * ways, ways), offset + k * near, far) for k in range(len(inner))]
        return [
            Region((*box[:axis], side, *box[axis + 2 :]), start, (*strides[:axis], stride, *strides[axis + 2 :]))
            for side, start, stride in sides
        ]


def volume(box: Box) -> int:
    return prod(map(len, box))


def intersect(a: Box, b: Box) -> Box | None:
    shared = []
    for x, y in zip(a, b, strict=True):
        if x.start >= y.stop or y.start >= x.stop:
            return None
        shared.append(range(max(x.start, y.start), min(x.stop, y.stop)))
    return tuple(shared)


def subtract(boxes: Sequence[Box], cut: Box) -> list[Box]:
    """Returns what `boxes` have outside `cut`."""
    left = []
    for box in boxes:
        shared = intersect(box, cut)
        if shared is None:
            left.append(box)
            continue
        for axis, (outer, inner) in enumerate(zip(box, shared, strict=True)):
            sides = (range(outer.start, inner.start), range(inner.stop, outer.stop))
            left += [(*shared[:axis], side, *box[axis + 1 :]) for side in sides if side]
    return left


@lru_cache(maxsize=256)
def overlay(whole: Box, layers: tuple[Box, ...]) -> tuple[tuple[tuple[int, Box], ...], tuple[Box, ...]]:
    """Lays boxes over one another in turn. Returns the parts that show, each with its box's index, and the holes."""
    holes = [whole] if volume(whole) else []
    shown = []
    for index in reversed(range(len(layers))):
        shown += [(index, shared) for hole in holes if (shared := intersect(hole, layers[index])) is not None]
        holes = subtract(holes, layers[index])
    return tuple(reversed(shown)), tuple(holes)


def runs(shape: Shape, boxes: Sequence[Box]) -> list[range]:
    """Returns the ranges of a row-major array that `boxes` occupy."""
    strides = row_major(shape)
    found = []
    for box in boxes:
        # A run spans the last axis that is cut short, and all after it.
        last = max((axis for axis, size in enumerate(shape) if len(box[axis]) != size), default=0)
        length = volume(box[last:])
        for corner in product(*box[:last], *(side[:1] for side in box[last:])):
            start = sum(index * stride for index, stride in zip(corner, strides, strict=True))
            found.append(range(start, start + length))
    return found


@lru_cache(maxsize=16384)
def regions(shape: Shape, offset: int, axes: tuple[Axis, ...]) -> tuple[Region, ...]:
    """Cuts a view of a row-major array into boxes of it. The view begins at `offset` here, and at 0 there.

    Copying a [4, 6] array into its transpose has the axes (4, 6, 1) and (6, 1, 4), and is one region: the whole box,
    with the strides (1, 4). Every second row of it is two regions.
    """
    if any(axis.size == 0 for axis in axes):
        return ()
    found = []
    for region in _cut(shape, offset, 0, _joined(axes)):
        found.append(region)
        if len(found) > MAX_BOXES:
            raise TooScatteredError
    return tuple(found)


@lru_cache(maxsize=16384)
def interleave_of(shape: Shape, axes: tuple[Axis, ...]) -> Interleave | None:
    """Returns how to see an array so that a view which takes every second index of an axis is few boxes."""
    for loop, (axis, stride) in product(_joined(axes), enumerate(row_major(shape))):
        ways, rest = divmod(loop.here, stride or 1)
        if not rest and 1 < ways <= _MOST_WAYS and ways < min(loop.size, shape[axis]) and shape[axis] % ways == 0:
            return Interleave(axis, ways)
    return None


def _joined(axes: Sequence[Axis]) -> list[Axis]:
    """Makes one loop of any that nest without a gap in both arrays."""
    joined: list[Axis] = []
    for axis in sorted((axis for axis in axes if axis.size > 1), key=lambda axis: axis.here):
        inner = joined[-1] if joined else None
        if inner and (axis.here, axis.there) == (inner.size * inner.here, inner.size * inner.there):
            joined[-1] = inner._replace(size=inner.size * axis.size)
        else:
            joined.append(axis)
    return joined


def _cut(shape: Shape, here: int, there: int, axes: Sequence[Axis]) -> Iterator[Region]:
    strides = row_major(shape)
    corner = [here // stride % size for stride, size in zip(strides, shape, strict=True)]
    free = {stride: k for k, stride in enumerate(strides) if shape[k] > 1}
    sizes, steps = [1] * len(shape), [0] * len(shape)
    for index, axis in enumerate(axes):
        if axis.size == 1:
            continue
        parts: Sequence[tuple[int, list[Axis]]]  # Each replaces this loop, from one of its steps on.
        k = free.pop(axis.here, None)
        if k is None:
            if axis.size > MAX_BOXES:
                raise TooScatteredError
            parts = [(step, []) for step in range(axis.size)]
        elif corner[k] + axis.size <= shape[k]:
            sizes[k], steps[k] = axis.size, axis.there
            continue
        else:
            # The loop wraps around axis k: the tail of a row, whole rows, and the head of a row.
            row = shape[k]
            tail = -corner[k] % row
            rows, head = divmod(axis.size - tail, row)
            parts = [
                (0, [axis._replace(size=tail)]),
                (tail, [axis._replace(size=row), Axis(rows, row * axis.here, row * axis.there)]),
                (axis.size - head, [axis._replace(size=head)]),
            ]
        for step, loops in parts:
            if all(loop.size for loop in loops):
                rest = [*axes[:index], *loops, *axes[index + 1 :]]
                yield from _cut(shape, here + step * axis.here, there + step * axis.there, rest)
        return
    box = tuple(range(start, start + size) for start, size in zip(corner, sizes, strict=True))
    yield Region(box, there, tuple(steps))
