"""The layout of a sink that takes every tensor whole."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from reshard._errors import InputError
from reshard._layout import Buffer, Offer

# Loaders join the modules of each entry into one parameter, so their tensors must come in one call. Some would drop
# both without a word, and others would hold on to the first, whose memory is used again.
ARRIVE_TOGETHER = (
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("indexer.wk.weight", "indexer.weights_proj.weight"),
    ("compressor.wkv", "compressor.wgate"),
    ("wq_a", "wkv"),
)

CASTABLE = (torch.float32, torch.bfloat16, torch.float16)


class Match(NamedTuple):
    """A tensor's name, without the module by which an entry of a table such as ARRIVE_TOGETHER matches it."""

    entry: int
    parent: str
    parameter: str


def match_of(name: str, together: Sequence[Sequence[str]] = ARRIVE_TOGETHER) -> Match | None:
    """Tensors that a loader joins have equal matches. The first entry that matches counts."""
    dotted = f".{name}."
    for entry, modules in enumerate(together):
        for module in modules:
            parent, found, parameter = dotted.partition(f".{module}.")
            if found:
                return Match(entry, parent, parameter)
    return None


def whole_tensors(
    offer: Offer,
    dtype: torch.dtype | None = None,
    together: Sequence[Sequence[str]] = ARRIVE_TOGETHER,
    names: Mapping[str, str] | None = None,
) -> list[Buffer]:
    """Modules that are named in one entry of `together`, and have one parent, share a group.

    `names` has those of the buffers, each with the tensor that it holds. By default each tensor has one, of its name.
    Only matrices are cast to `dtype`, but for those that are kept in fp32. Vectors weigh nothing, and some are too.
    """
    kept = offer.kept_in_fp32.get(dtype, frozenset()) if dtype else frozenset()
    bundles: dict[Hashable, list[Buffer]] = {}
    for name, held in (names or {name: name for name in offer.tensors}).items():
        if held in offer.without_hub_form:
            raise InputError(f"{held} cannot be handed to a loader: it is no view of the checkpoint's tensors")
        info, match = offer.tensors[held], match_of(name, together)
        cast = dtype if dtype and info.dtype in CASTABLE and len(info.shape) > 1 and held not in kept else info.dtype
        bundle = bundles.setdefault((match.entry, match.parent) if match else name, [])
        buffer = Buffer.holding(held, info.shape, cast, delivery="tensors")
        bundle.append(replace(buffer, name=name, with_previous=bool(bundle)))
    return [buffer for bundle in bundles.values() for buffer in bundle]
