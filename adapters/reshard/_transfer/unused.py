"""The option `skip_unused`: which of a trainer's tensors an engine can do without."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace

from reshard._core import Layout
from reshard._layout import TensorInfo
from reshard._options import Options
from reshard._trainers.torch.lora import once_merged
from reshard._utils.log import log

_LAYER = re.compile(r".*?\.\d+\.")


def without_unused(options: Options, source: Layout, target: Layout, *, warns: bool) -> Options:
    """Narrows `only`. A tensor of a layer that the engine does have changes what that computes, so it stays refused."""
    held = target.tensors()
    offered = source.tensors()
    unused = [name for name in options.only or once_merged(offered) if name not in held]
    kept = [name for name in options.only or held if name in held]
    if not (unused and kept) or not set(map(_part_of, held)).isdisjoint(map(_part_of, unused)):
        return options
    # A head has the embedding's shape. An engine that ties its own would generate from another model.
    is_like_embedding = _outer_shapes(offered, unused) & _outer_shapes(offered, kept)
    if is_like_embedding or any(name.endswith("lm_head.weight") for name in unused):
        return options
    if warns:
        more = f" and {len(unused) - 1} more" * (len(unused) > 1)
        log.warning("The engine has no place for %s%s, so updates leave that out", unused[0], more)
    return replace(options, only=kept)


def _outer_shapes(tensors: Mapping[str, TensorInfo], names: Iterable[str]) -> set[tuple[int, ...]]:
    """Of the matrices outside the numbered layers."""
    shapes = (tuple(tensors[name].shape) for name in names if name in tensors and not _LAYER.match(name))
    return {shape for shape in shapes if len(shape) == 2}


def _part_of(name: str) -> str:
    """Its numbered layer, or else its module."""
    layer = _LAYER.match(name)
    return layer[0] if layer else name.rpartition(".")[0] or name
