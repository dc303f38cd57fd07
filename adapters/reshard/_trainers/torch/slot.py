import math
from collections.abc import Hashable
from typing import Any

import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import DTensor

from reshard._errors import InputError
from reshard._layout import Buffer, Piece, row_major
from reshard._trainers.torch.placements import local_shard, no_piece
from reshard._utils.tensors import why_freed, why_not_plain


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    local = tensor._local_tensor if isinstance(tensor, DTensor) else tensor
    return local.wait() if isinstance(local, AsyncCollectiveTensor) else local


def identity(tensor: torch.Tensor) -> Hashable:
    """Equal for tied tensors, even if they are two objects, and on a rank that holds none of them."""
    local = local_part(tensor)
    placements = tensor.placements if isinstance(tensor, DTensor) else None
    memory = local.untyped_storage()._cdata, local.storage_offset(), local.stride()
    return memory, tensor.shape, tensor.dtype, placements


def same_values(gathered: torch.Tensor, shard: torch.Tensor) -> bool:
    """Whether part of a gathered parameter is what FSDP would make of `shard`."""
    one, other = gathered.detach(), shard.detach().to(gathered.device, gathered.dtype)
    return torch.equal(one, other) or bool(((one == other) | (one.isnan() & other.isnan())).all())


class Slot:
    """A parameter or a buffer: its place in its module, which outlasts any one tensor, and how that tensor is cut."""

    __slots__ = ("dtype", "is_buffer", "key", "local_shape", "name", "shape", "spec", "strides", "table")

    def __init__(self, name: str, table: dict[str, Any], key: str, is_buffer: bool) -> None:
        self.name = name
        self.table = table
        self.key = key
        self.is_buffer = is_buffer
        tensor = table[key]
        local = local_part(tensor)
        if torch.nn.parameter.is_lazy(local):
            raise InputError(f"{name} is not initialised yet")
        if flaw := why_not_plain(local):
            raise InputError(f"{name} {flaw}")
        self.spec = tensor._spec if isinstance(tensor, DTensor) else None
        self.shape = tuple(tensor.shape)
        self.local_shape = tuple(local.shape)
        self.dtype = local.dtype
        self.strides = None if local.is_contiguous() else local.stride()

    def describe(self, under_fsdp2: bool) -> Buffer:
        """A tensor that is not contiguous is described as the memory from its first element to its last."""
        shard = local_shard(self.name, self.spec, self.local_shape, under_fsdp2)
        if shard is None or 0 in self.local_shape:
            pieces = [no_piece(self.name, self.shape)] if self.shape else []
        else:
            strides = self.strides or row_major(self.local_shape)
            slices = shard.slices(0, math.prod(self.local_shape), 0, strides)
            pieces = [Piece(self.name, self.shape, box, offset, strides) for box, offset in slices]
        return Buffer(self.name, self.dtype, (self.extent(),) if self.strides else self.local_shape, pieces)

    def extent(self) -> int:
        """The elements from the first to the last."""
        if not self.strides:
            return math.prod(self.local_shape)
        return 1 + sum((size - 1) * stride for size, stride in zip(self.local_shape, self.strides, strict=True))

    def tensor(self) -> torch.Tensor:
        tensor = self.table.get(self.key)
        if tensor is None:
            raise InputError(f"{self.name} has been removed from its module")
        spec = tensor._spec if isinstance(tensor, DTensor) else None
        if geometry(spec) != geometry(self.spec):
            raise InputError(f"{self.name} is {spec or 'a plain tensor'}, but was {self.spec or 'plain'} at first")
        local = local_part(tensor)
        if not self.strides:
            return local
        if (local.shape, local.stride()) != (self.local_shape, self.strides):
            raise InputError(
                f"{self.name} has the shape {list(local.shape)} and strides {list(local.stride())}, but had "
                f"{list(self.local_shape)} and {list(self.strides)} at first"
            )
        if flaw := why_not_plain(local) or why_freed(local, self.extent()):
            raise InputError(f"{self.name} {flaw}")
        return local.detach().as_strided((self.extent(),), (1,))


def geometry(spec: Any) -> Hashable:
    """With the placements' types, since in PyTorch 2.6 a Shard equals a strided one."""
    kinds = spec and tuple(map(type, spec.placements))
    return spec and (spec.mesh, spec.placements, kinds, spec.shape, getattr(spec, "shard_order", None))
