"""Lets an engine in block FP8 say which of a trainer's tensors are to be quantised for it."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from reshard import Offer, TensorInfo
from reshard._engines.model import ModelAdapter
from reshard._engines.tracer.trace import Scope, trace
from reshard._engines.tracer.weights import Layer
from reshard._transfer.whole_tensors import CASTABLE

# These mirror interface/quant_scheme.h.
_BLOCK = 128
_SCALE_SUFFIX = "_scale_inv"


def as_quantised(adapter: ModelAdapter, layers: Sequence[Layer], offer: Offer, scope: Scope) -> Offer:
    """Returns the offer as an FP8 checkpoint would make it. The core quantises whatever a sink then asks for that way.

    A first trace shows which tensors the loader puts into parameters that have block scales.
    """
    weights = {weight.name: weight for layer in layers for weight in layer.weights}
    narrow = [
        weight
        for name, weight in weights.items()
        if weight.form.dtype == torch.float8_e4m3fn and name + _SCALE_SUFFIX in weights
    ]
    if not narrow or any(name.endswith(_SCALE_SUFFIX) for name in offer.tensors):
        return offer
    traced = trace(adapter, layers, offer, scope)
    recorder = traced.recorder
    wanted = {traced.names[source] for weight in narrow for source in traced.contents[weight].sources}
    # Of a tensor that is only for other ranks, this one cannot tell the type that they want.
    used = set(recorder.fallback_reasons).union(
        *recorder.load_together, *(contents.sources for contents in traced.contents.values())
    )
    used = {traced.names[name] for name in used if name in traced.names}

    tensors = {}
    for name, info in offer.tensors.items():
        if name in wanted and len(info.shape) == 2 and info.dtype in CASTABLE:
            tensors[name] = TensorInfo(info.shape, torch.float8_e4m3fn)
            tensors[name + _SCALE_SUFFIX] = TensorInfo(tuple(-(-size // _BLOCK) for size in info.shape), torch.float32)
        elif name in used:
            tensors[name] = info
    aliases = {alias: name for alias, name in offer.aliases.items() if name in tensors}
    return replace(offer, tensors=tensors, aliases=aliases)
