"""Reads a DTensor's placements, from which C++ works out the elements that a rank holds."""

from typing import Any

from torch.distributed.tensor.placement_types import Replicate, Shard, _StridedShard

from reshard._core import LocalShard
from reshard._errors import InputError
from reshard._layout import Piece, Shape


def local_shard(name: str, spec: Any, local_shape: Shape, under_fsdp2: bool = False) -> LocalShard | None:
    """`spec` is a DTensor's, or None for a plain tensor. The result is None on a rank outside the mesh."""
    if spec is None:
        return LocalShard(local_shape, (), False)
    placements = spec.placements
    for placement in placements:
        if type(placement) not in (Replicate, Shard, _StridedShard):
            raise InputError(f"{name} has the placement {placement!r}, which cannot be read in place; redistribute it")
    if (coordinate := spec.mesh.get_coordinate()) is None:
        return None
    order = [axis for entry in getattr(spec, "shard_order", None) or () for axis in entry.mesh_dims]
    if not order or any(type(placement) is _StridedShard for placement in placements):
        order = [axis for axis, placement in enumerate(placements) if type(placement) is not Replicate]
    cuts = []
    for axis in order:
        dim, factor = placements[axis].dim % len(spec.shape), int(getattr(placements[axis], "split_factor", 1))
        cuts.append((dim, spec.mesh.size(axis), coordinate[axis], factor))
    shard = LocalShard(tuple(spec.shape), cuts, under_fsdp2)
    if (wanted := shard.shape()) != local_shape and not (0 in wanted and 0 in local_shape):
        cut = f"{list(spec.shape)} placed as {placements}"
        raise InputError(f"{name} has the local shape {list(local_shape)}, but {cut} gives {list(wanted)}")
    return shard


def no_piece(name: str, shape: Shape) -> Piece:
    """Names a tensor that a rank holds none of. Ranks that name the same tensors are far quicker to connect."""
    return Piece(name, shape, (range(0),) * len(shape))
