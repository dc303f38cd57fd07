"""Which elements of a DTensor a rank holds."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from torch.distributed.tensor.placement_types import Replicate, Shard, _StridedShard

from reshard._errors import InputError
from reshard._layout import Box, Piece, Shape

# Along one axis, the indices of the whole tensor that a rank holds, in the order in which it holds them.
Runs = list[range]


def length(runs: Runs) -> int:
    return sum(map(len, runs))


def section(runs: Runs, begin: int, end: int) -> Runs:
    found = []
    for run in runs:
        found.append(run[max(begin, 0) : max(end, 0)])
        begin, end = begin - len(run), end - len(run)
    return [run for run in found if run]


def chunk(runs: Runs, parts: int, index: int) -> Runs:
    """As torch.chunk cuts: 9 over 4 is 3, 3, 3, 0."""
    size = -(-length(runs) // parts)
    return section(runs, index * size, (index + 1) * size)


def held_by(spec: Any, name: str, under_fsdp2: bool = False) -> list[Runs] | None:
    """The runs along each axis, for a DTensor's spec. None on a rank outside its mesh."""
    for placement in spec.placements:
        if type(placement) not in (Replicate, Shard, _StridedShard):
            raise InputError(f"{name} has the placement {placement!r}, which cannot be read in place; redistribute it")
    if (coordinate := spec.mesh.get_coordinate()) is None:
        return None
    order = [axis for entry in getattr(spec, "shard_order", None) or () for axis in entry.mesh_dims]
    if not order or any(type(placement) is _StridedShard for placement in spec.placements):
        order = [axis for axis, placement in enumerate(spec.placements) if type(placement) is not Replicate]
    # A strided shard is a chunk of each of several blocks, such as of gate and of up.
    cuts = [(axis, int(getattr(spec.placements[axis], "split_factor", 1))) for axis in order]
    if under_fsdp2 and len(cuts) > 1 and cuts[0][1] > 1:
        first, *later = (spec.placements[axis] for axis in order)
        # FSDP2 means by it that it cuts last. That comes to the same only where the cuts are nearly even.
        if any(placement.dim == first.dim for placement in later):
            cuts = [*cuts[1:], (order[0], 1)]
    held = [[range(size)] for size in spec.shape]
    for axis, blocks in cuts:
        dim = spec.placements[axis].dim
        held[dim] = [
            run
            for block in range(blocks)
            for run in chunk(chunk(held[dim], blocks, block), spec.mesh.size(axis), coordinate[axis])
        ]
    return held


def check_local_shape(held: Sequence[Runs], shape: Sequence[int], spec: Any, name: str) -> None:
    wanted = [length(runs) for runs in held]
    if wanted != list(shape) and not (0 in wanted and 0 in shape):
        cut = f"{list(spec.shape)} placed as {spec.placements}"
        raise InputError(f"{name} has the local shape {list(shape)}, but {cut} gives {wanted}")


def pieces_of(
    name: str, shape: Shape, held: Sequence[Runs], local: Box, offset: int, strides: tuple[int, ...]
) -> Iterator[Piece]:
    """The pieces in the box `local` of a rank's own tensor, when that box lies at `offset` with `strides`."""
    axes = []
    for runs, indices, stride in zip(held, local, strides, strict=True):
        within = section(runs, indices.start, indices.stop)
        axes.append([(run, length(within[:number]) * stride) for number, run in enumerate(within)])
    for corner in itertools.product(*axes):
        yield Piece(name, shape, tuple(run for run, _ in corner), offset + sum(step for _, step in corner), strides)


def no_piece(name: str, shape: Shape) -> Piece:
    """Names a tensor that a rank holds none of. Ranks that name the same tensors are far quicker to connect."""
    return Piece(name, shape, (range(0),) * len(shape))
