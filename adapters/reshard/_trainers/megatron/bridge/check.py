"""Compares a family's pieces with those that Megatron-Bridge's export shows."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from reshard._layout import Box, Buffer, Piece, Shape, row_major
from reshard._tracing.geometry import Axis, Region, TooScatteredError, intersect, regions, volume
from reshard._trainers.megatron.bridge.trace import BridgeTrace

_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj\.weight")
# A piece without its name: the tensor's shape, the box, the offset, the strides and the addend.
_Place = tuple[Shape, Box, int, tuple[int, ...], float]


class Comparison(NamedTuple):
    """Both are by the weights' names. The rest are confirmed."""

    disagreements: dict[str, str]
    unchecked: dict[str, str]


def compare(buffers: Sequence[Buffer], trace: BridgeTrace) -> Comparison:
    """`buffers` have the family's pieces."""
    found = Comparison({}, dict(trace.failures))
    found.unchecked.update((weight, f"it computes {one.name}") for one in trace.computed for weight in one.weights)
    bridge_has = {piece.name: piece.shape for pieces in trace.pieces.values() for piece in pieces}
    family = [_by_name([_stacked(piece, bridge_has) for piece in buffer.pieces]) for buffer in buffers]
    family_has = {name for ours in family for name in ours}
    for buffer, ours in zip(buffers, family, strict=True):
        theirs = _by_name(trace.pieces[buffer.name])
        if ours and buffer.name in trace.altered:
            found.disagreements[buffer.name] = f"Bridge changes its values {trace.altered[buffer.name]}"
        # A weight of which Bridge takes nothing is another's replica.
        elif theirs and buffer.name not in found.unchecked:
            shared = [name for name in ours if name in theirs]
            names = f"the family puts it in {' and '.join(ours) or 'no tensor'}, and Bridge in {' and '.join(theirs)}"
            # Either may add copies, as for MTP, or know a form of the hub's in which the names are others.
            if (ours.keys() - shared) & bridge_has.keys() or (theirs.keys() - shared) & family_has:
                found.disagreements[buffer.name] = names
            elif not shared or (len(shared) < len(ours) and len(shared) < len(theirs)):
                found.unchecked[buffer.name] = names
            for name in shared:
                try:
                    if difference := _difference(buffer.shape, ours[name], theirs[name]):
                        found.disagreements.setdefault(buffer.name, difference.format(name))
                except TooScatteredError:
                    found.unchecked[buffer.name] = f"it lies in {name} in too many parts"
    return found


def _stacked(piece: Piece, shapes: Mapping[str, Shape]) -> Piece:
    """A piece of one expert as a piece of a stack, if `shapes` has that. Bridge 0.5 knows only Qwen3.5's stacks."""
    if piece.name in shapes or not (match := _EXPERT.fullmatch(piece.name)):
        return piece
    (prefix, expert, role), (height, width), (rows, columns) = match.groups(), piece.shape, piece.box
    name, parts = (f"{prefix}.down_proj", 1) if role == "down" else (f"{prefix}.gate_up_proj", 2)
    if shapes.get(name, ())[1:] != (parts * height, width):
        return piece
    first = height if role == "up" else 0
    box = range(int(expert), int(expert) + 1), range(first + rows.start, first + rows.stop, rows.step), columns
    return replace(piece, name=name, shape=shapes[name], box=box, strides=(0, *_strides_of(piece)))


def _strides_of(piece: Piece) -> tuple[int, ...]:
    return piece.strides or row_major(tuple(map(len, piece.box)))


def _by_name(pieces: Sequence[Piece]) -> Mapping[str, tuple[_Place, ...]]:
    places: dict[str, list[_Place]] = {}
    for piece in pieces:
        place = piece.shape, piece.box, piece.offset, _strides_of(piece), piece.addend
        places.setdefault(piece.name, []).append(place)
    return {name: tuple(listed) for name, listed in places.items()}


@lru_cache(maxsize=4096)  # Layers and experts repeat.
def _difference(held: Shape, ours: tuple[_Place, ...], theirs: tuple[_Place, ...]) -> str | None:
    """Says how two lists of pieces of a tensor differ, however each is cut. The text has a place for its name."""
    if (shape := ours[0][0]) != theirs[0][0]:
        return f"{{}} has the shape {list(shape)} in the family, and {list(theirs[0][0])} in Bridge"
    a, b = (
        [(region, place[-1]) for place in places for region in _in_weight(held, place)] for places in (ours, theirs)
    )
    agreed = 0
    for one, addend in a:
        for other, others_addend in b:
            if (box := intersect(one.box, other.box)) is None or not _is_same(one.part(box), other.part(box)):
                continue
            if addend != others_addend:
                return f"the family adds {addend:g} to it to make {{}}, and Bridge adds {others_addend:g}"
            agreed += volume(box)
    if agreed == sum(volume(one.box) for one, _ in a) == sum(volume(other.box) for other, _ in b):
        return None
    return "they put its elements in different places of {}"


def _in_weight(held: Shape, place: _Place) -> list[Region]:
    """Returns a piece as boxes of the weight, each with its elements' numbers in the hub's tensor."""
    shape, box, offset, strides, _ = place
    sides = list(zip(box, strides, row_major(shape), strict=True))
    first = sum(side.start * there for side, _, there in sides)
    axes = tuple(Axis(len(side), here, side.step * there) for side, here, there in sides)
    return [region._replace(offset=first + region.offset) for region in regions(held, offset, axes)]


def _is_same(a: Region, b: Region) -> bool:
    steps = zip(a.box, a.strides, b.strides, strict=True)
    return a.offset == b.offset and all(x == y for side, x, y in steps if len(side) > 1)
