"""The layout of a sink that takes every tensor whole."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace

import torch

from reshard._errors import InputError
from reshard._layout import Buffer, Offer
from reshard._trainers.torch.hub import NO_HUB_FORM

# DeepSeek's loaders fuse these two, and drop both without a word if they come in different calls.
LATENT_ATTENTION = (("q_a_proj", "kv_a_proj_with_mqa"),)

CASTABLE = (torch.float32, torch.bfloat16, torch.float16)


def whole_tensors(
    offer: Offer,
    dtype: torch.dtype | None = None,
    together: Sequence[Sequence[str]] = LATENT_ATTENTION,
    names: Iterable[str] | None = None,
) -> list[Buffer]:
    """Modules that are named in one entry of `together`, and have one parent, share a group.

    Only matrices are cast to `dtype`. Vectors weigh nothing, and engines keep some of them wider.
    """
    bundles: dict[Hashable, list[Buffer]] = {}
    for name in offer.tensors if names is None else names:
        if name.endswith(NO_HUB_FORM):
            raise InputError(f"{name} cannot be handed to a loader: it is no view of the checkpoint's tensors")
        info = offer.tensors[name]
        cast = dtype if dtype and info.dtype in CASTABLE and len(info.shape) > 1 else info.dtype
        bundle = bundles.setdefault(bundle_of(name, together), [])
        buffer = Buffer.holding(name, info.shape, cast, delivery="tensors")
        bundle.append(replace(buffer, with_previous=True) if bundle else buffer)
    return [buffer for bundle in bundles.values() for buffer in bundle]


def bundle_of(name: str, together: Sequence[Sequence[str]]) -> Hashable:
    steps = name.split(".")
    for number, modules in enumerate(together):
        for depth, step in enumerate(steps):
            if step in modules:
                return number, *steps[:depth]
    return name
