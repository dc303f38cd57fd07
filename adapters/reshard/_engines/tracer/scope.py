"""Finds which part of an engine's model a trainer holds, and what the loader calls it."""

import contextlib
from collections.abc import Sequence

from reshard import InputError, Offer
from reshard._engines.model import ModelAdapter
from reshard._engines.tracer.trace import Scope, running
from reshard._engines.tracer.weights import Layer, Weight
from reshard._layout import Box
from reshard._utils.sub_models import NESTINGS, Nesting, is_in_layer, left_sub_models, towers_in, towers_of


def scope_of(adapter: ModelAdapter, layers: Sequence[Layer], offer: Offer) -> Scope:
    config, nesting = adapter.config_json(), Nesting()
    if towers_of(config) and not towers_in(offer.tensors):
        nesting = next((one for one in NESTINGS if _loads_layers(adapter, layers, offer, one)), nesting)
    weights = {weight.name: weight for layer in layers for weight in layer.weights}
    sub_models = {weights[name]: part for name, part in left_sub_models(weights, offer.tensors, config).items()}
    return Scope(nesting, sub_models, _excluded(adapter, layers, offer, nesting) if offer.excluded else {})


def _loads_layers(adapter: ModelAdapter, layers: Sequence[Layer], offer: Offer, nesting: Nesting) -> bool:
    """Vectors show it as well as matrices do, and no engine quantises them."""
    vectors = [name for name, info in offer.tensors.items() if len(info.shape) == 1 and is_in_layer(name)]
    with running(adapter, layers, offer) as run, contextlib.suppress(InputError):
        run.load({nesting(name): name for name in vectors})
    return any(contents.sources for contents in run.contents.values())


def _excluded(
    adapter: ModelAdapter, layers: Sequence[Layer], offer: Offer, nesting: Nesting
) -> dict[Weight, list[Box]]:
    """Returns every weight of the layers that the excluded tensors would reach, with the boxes that they would fill."""
    with running(adapter, layers, Offer(offer.excluded)) as run:
        run.find_rejected([(nesting(name), name) for name in offer.excluded])
    reached = [layer for layer in layers if any(run.contents[weight].sources for weight in layer.weights)]
    blocks = {weight: run.contents[weight].blocks for layer in reached for weight in layer.weights}
    return {weight: [block.region.box for block in some if block.source] for weight, some in blocks.items()}
