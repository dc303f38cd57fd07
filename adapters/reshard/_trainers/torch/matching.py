"""Finds the buffers that were described when connecting among those that a model has now."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence

import torch

from reshard._errors import InputError
from reshard._layout import Buffer

REMEDY = "close and begin anew"


def places_of(described: Sequence[Buffer], found: Sequence[Buffer]) -> Sequence[int]:
    """Where each of `described` is among `found`. Those without pieces do not count, and types are checked later."""
    places, wanted = _by_contents(found), _by_contents(described)
    if places.keys() == wanted.keys():
        order = [places[contents] for contents in wanted]
        return range(len(order)) if order == list(range(len(found))) else order
    old, new = ({piece.name for buffer in buffers for piece in buffer.pieces} for buffers in (described, found))
    if changed := (old - new) or (new - old):
        what = "removed" if old - new else "added"
        raise InputError(f"{min(changed)} has been {what}, so the model has changed since it was connected; {REMEDY}")
    contents = next(one for one in (*places, *wanted) if (one in places) != (one in wanted))
    name = found[places[contents]].name if contents in places else described[wanted[contents]].name
    raise InputError(f"the model has changed since it was connected, at {name}; {REMEDY}")


def pick(tensors: list[torch.Tensor], places: Sequence[int]) -> list[torch.Tensor]:
    return tensors if places == range(len(tensors)) else list(map(tensors.__getitem__, places))


def check_ties(described: Mapping[str, str], found: Mapping[str, str]) -> None:
    if changed := described.items() ^ found.items():
        raise InputError(f"the tie of {min(changed)[0]} has changed since connecting; {REMEDY}")


def _by_contents(buffers: Sequence[Buffer]) -> dict[Hashable, int]:
    """An engine may hold a tied tensor twice, so those that are alike are numbered."""
    places: dict[Hashable, int] = {}
    seen: Counter[Hashable] = Counter()
    for place, buffer in enumerate(buffers):
        if buffer.pieces:
            contents = buffer.shape, tuple(buffer.pieces)
            seen[contents] += 1
            places[contents, seen[contents]] = place
    return places
