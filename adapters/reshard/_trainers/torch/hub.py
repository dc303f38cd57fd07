"""Gives a transformers model's tensors the names and shapes that they have in its checkpoint.

transformers 5 renames some in memory, and stacks experts. `HubForm`, in C++, undoes that, as it does for stored
checkpoints. Here it gets the conversions of the installed transformers, which may be newer than its own data.
"""

import json
import sys
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import replace
from typing import Any

import torch

from reshard._core import Fp32Tensors, HubForm, View
from reshard._errors import InputError
from reshard._layout import Buffer, Piece, Shape
from reshard._trainers.torch.hub_rules import describe, own_class
from reshard._trainers.torch.tree import walk

# Ends the name of a tensor that transformers computes from the checkpoint's, so that only the same model takes it.
NO_HUB_FORM = " (as transformers holds it)"


class HubNames:
    """The module may be a model of transformers, or have some within it, as one with a value head has."""

    def __init__(self, module: torch.nn.Module, buffers: Sequence[Buffer], aliases: Mapping[str, str]) -> None:
        shapes = {piece.name: piece.shape for buffer in buffers for piece in buffer.pieces}
        shapes |= {alias: shapes[name] for alias, name in aliases.items() if name in shapes}
        self._names: dict[str, str] = {}
        self._views: dict[str, tuple[str, View]] = {}  # With the prefix of their model.
        self.without_hub_form: set[str] = set()
        for prefix, model in models_within(module):
            own = {name.removeprefix(prefix): shape for name, shape in shapes.items() if name.startswith(prefix)}
            self._add(prefix, HubForm(config_of(model), own, installed_data(model)), own)
            self._prefer_originals({prefix + name for name in getattr(model, "all_tied_weights_keys", ())}, aliases)

    def _add(self, prefix: str, form: HubForm, shapes: Mapping[str, Shape]) -> None:
        for name, shape in shapes.items():
            try:
                view = form.rearranged(name, shape)
            except InputError:
                self._names[prefix + name] = prefix + name + NO_HUB_FORM
                self.without_hub_form.add(prefix + name + NO_HUB_FORM)
                continue
            if view is None:
                self._names[prefix + name] = prefix + form.name_of(name)
            else:
                self._views[prefix + name] = prefix, view

    def _prefer_originals(self, copies: Set[str], aliases: Mapping[str, str]) -> None:
        """A tied tensor is sent under the name that comes first, but the hub has the one that transformers ties to."""
        originals = {first: alias for alias, first in aliases.items() if first in copies and alias not in copies}
        for first, alias in originals.items():
            self._names[first], self._names[alias] = self.name(alias), self.name(first)

    def name(self, live: str) -> str:
        return self._names.get(live, live)

    def is_rearranged(self, live: str) -> bool:
        return live in self._views

    def translate(self, buffer: Buffer) -> Buffer:
        if all(piece.name not in self._views and self.name(piece.name) == piece.name for piece in buffer.pieces):
            return buffer
        return replace(buffer, pieces=[found for piece in buffer.pieces for found in self._translate(piece)])

    def _translate(self, piece: Piece) -> Sequence[Piece]:
        if piece.name not in self._views:
            return [replace(piece, name=self.name(piece.name))]
        prefix, view = self._views[piece.name]
        pieces = view.pieces_of(piece) if all(piece.box) else ()
        return [replace(one, name=prefix + one.name) for one in pieces] if prefix else pieces


def kept_in_fp32(module: torch.nn.Module, buffers: Sequence[Buffer], dtype: torch.dtype) -> set[str]:
    """The matrices of `buffers`, which have the hub's names, that a cast of the module to `dtype` must spare."""
    pieces = (piece for buffer in buffers if buffer.dtype == torch.float32 for piece in buffer.pieces)
    names = {piece.name for piece in pieces if len(piece.shape) > 1}
    tables = (Fp32Tensors(config_of(model), installed_data(model)) for _, model in models_within(module) if names)
    return {name for table in tables for name in names if table.has(name, dtype)}


def models_within(module: torch.nn.Module) -> Iterator[tuple[str, Any]]:
    """The outermost models of transformers, each with the prefix of its tensors' names."""
    outer = None
    for prefix, candidate in walk(module) if "transformers" in sys.modules else ():
        if (outer is None or not prefix.startswith(outer)) and own_class(candidate):
            outer = prefix
            yield prefix, candidate


def config_of(model: Any) -> str:
    """With the model's own class, which a config that was made in memory or loaded into another class does not have."""
    kind = own_class(model)
    assert kind
    own = {"architectures": [kind.__name__], "model_type": model.config.model_type}
    return json.dumps(json.loads(model.config.to_json_string(use_diff=False)) | own)


def installed_data(model: Any) -> str:
    """It is empty where the built-in data must do: for transformers 4, and for early releases of 5."""
    loading = sys.modules.get("transformers.core_model_loading")
    if not hasattr(getattr(loading, "WeightTransform", None), "scope_prefix"):
        return ""
    return json.dumps(describe(model))
