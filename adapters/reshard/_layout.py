"""What one rank holds of a model. These mirror <reshard/layout.h>."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from math import prod
from typing import Literal

import torch

Shape = tuple[int, ...]
Box = tuple[range, ...]
Delivery = Literal["shards", "tensors"]


def whole(shape: Sequence[int]) -> Box:
    return tuple(range(size) for size in shape)


@cache
def row_major(shape: Shape) -> tuple[int, ...]:
    """The strides of a contiguous tensor, in elements."""
    return tuple(prod(shape[axis + 1 :]) for axis in range(len(shape)))


@dataclass(frozen=True, slots=True)
class Piece:
    """A box of the logical tensor `name`, and where it lies in a buffer.

    In elements, the box's first corner is at `offset`, and a step along axis k adds `strides[k]`.
    Without strides it is row-major, with no gaps. One range of the box may have a step, which must divide its axis.

    In a source, the tensor's elements are the buffer's plus `addend`, rounded to the buffer's type.
    """

    name: str
    shape: Shape  # Of the whole tensor.
    box: Box
    offset: int = 0
    strides: tuple[int, ...] = ()
    addend: float = 0.0


@dataclass(frozen=True, slots=True)
class Buffer:
    """One contiguous tensor of a rank, such as a parameter, and what it holds.

    A sink must list as `padding` the elements that no piece covers, and gets zeros there. With the delivery
    "tensors" it lends no memory, and gets the buffer in `Sink.take`: in one group with the buffer before it, if
    `with_previous` is set.
    """

    name: str
    dtype: torch.dtype
    shape: Shape
    pieces: Sequence[Piece]
    padding: Sequence[range] = ()
    delivery: Delivery = "shards"
    with_previous: bool = False

    @staticmethod
    def holding(
        name: str, shape: Sequence[int], dtype: torch.dtype, box: Box | None = None, delivery: Delivery = "shards"
    ) -> "Buffer":
        """A buffer that holds just `box` of the tensor `name`, row-major. The default is all of it."""
        box = whole(shape) if box is None else box
        return Buffer(name, dtype, tuple(map(len, box)), (Piece(name, tuple(shape), box),), delivery=delivery)


@dataclass(frozen=True, slots=True)
class TensorInfo:
    """A whole logical tensor, in the trainer's type."""

    shape: Shape
    dtype: torch.dtype


@dataclass(frozen=True, slots=True)
class Offer:
    """The logical tensors that the trainer has, in its order. Each must have a place on some rank of the engine.

    `aliases` gives the second names of tied tensors, as in {"lm_head.weight": "model.embed_tokens.weight"}.
    """

    tensors: Mapping[str, TensorInfo]
    aliases: Mapping[str, str] = field(default_factory=dict)
    only: frozenset[str] | None = None  # The option of that name.
    excluded: Mapping[str, TensorInfo] = field(default_factory=dict)  # What the Sender's `exclude` has left out.
    without_hub_form: frozenset[str] = frozenset()  # As in Source.without_hub_form.
    kept_in_fp32: Mapping[torch.dtype, frozenset[str]] = field(default_factory=dict)  # Likewise, for bf16 and fp16.
