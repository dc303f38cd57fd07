"""Gives a transformers model's tensors the names and shapes that they have in its checkpoint.

transformers 5 renames some in memory, and stacks experts. Its own way back, which save_pretrained takes, is run here on
tensors with no storage. What comes out are views, and those show where each of the checkpoint's tensors lies.
"""

import copy
import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from reshard._layout import Buffer, Piece, Shape, row_major
from reshard._trainers.torch.tree import unwrap

# Ends the name of a tensor that transformers computes from the checkpoint's, so that only the same model takes it.
NO_HUB_FORM = " (as transformers holds it)"


@dataclass(frozen=True)
class Window:
    """A tensor of the checkpoint, within a live one."""

    name: str
    shape: Shape
    indices: tuple[range, ...]  # Along each axis of the live tensor.
    axes: tuple[int | None, ...]  # The live axis that each of its own runs along; none if it has one index.

    @staticmethod
    def of(name: str, view: torch.Tensor, shape: Shape) -> "Window | None":
        """None unless each axis of `view` runs along one axis of the contiguous tensor of `shape` that it views."""
        strides = row_major(shape)
        corner = [int(view.storage_offset()) // stride % size for stride, size in zip(strides, shape, strict=True)]
        indices = [range(index, index + 1) for index in corner]
        axes: list[int | None] = []
        for size, stride in zip(view.shape, view.stride(), strict=True):
            axis = next((axis for axis, unit in enumerate(strides) if stride >= unit and shape[axis] > 1), None)
            if size == 1:
                axes.append(None)
                continue
            if axis is None or axis in axes or stride % strides[axis]:
                return None
            indices[axis] = range(corner[axis], shape[axis], stride // strides[axis])[:size]
            if len(indices[axis]) != size:
                return None
            axes.append(axis)
        return Window(name, tuple(view.shape), tuple(indices), tuple(axes))

    def crop(self, piece: Piece) -> Piece | None:
        """What a piece of the live tensor holds of this one."""
        offset = piece.offset
        spans = []
        for indices, held, stride in zip(self.indices, piece.box, piece.strides, strict=True):
            span = range(count_below(indices, held.start), count_below(indices, held.stop))
            if not span:
                return None
            offset += (indices[span.start] - held.start) * stride
            spans.append(span)
        box = tuple(range(1) if axis is None else spans[axis] for axis in self.axes)
        strides = tuple(1 if axis is None else piece.strides[axis] * self.indices[axis].step for axis in self.axes)
        return Piece(self.name, self.shape, box, offset, strides)


def count_below(indices: range, bound: int) -> int:
    return len(range(indices.start, min(bound, indices.stop), indices.step))


class HubNames:
    def __init__(self, model: torch.nn.Module, buffers: Sequence[Buffer], aliases: Mapping[str, str]) -> None:
        shapes = {piece.name: piece.shape for buffer in buffers for piece in buffer.pieces}
        shapes |= {alias: shapes[name] for alias, name in aliases.items() if name in shapes}
        self._names: dict[str, str] = {}
        self.without_hub_form: set[str] = set()
        self._windows: dict[str, list[Window]] = {}
        for name, views in views_of(unwrap(model), shapes).items():
            windows = [Window.of(hub_name, view, shapes[name]) for hub_name, view in views.items()]
            if len(views) == 1 and all(view.shape == shapes[name] and view.is_contiguous() for view in views.values()):
                self._names[name] = next(iter(views))
            elif all(windows) and sum(view.numel() for view in views.values()) == math.prod(shapes[name]):
                self._windows[name] = [window for window in windows if window]
            else:
                self._names[name] = name + NO_HUB_FORM
                self.without_hub_form.add(self._names[name])

    def name(self, live: str) -> str:
        return self._names.get(live, live)

    def is_rearranged(self, live: str) -> bool:
        return live in self._windows

    def translate(self, buffer: Buffer) -> Buffer:
        if all(piece.name not in self._windows and self.name(piece.name) == piece.name for piece in buffer.pieces):
            return buffer
        return replace(buffer, pieces=[found for piece in buffer.pieces for found in self._translate(piece)])

    def _translate(self, piece: Piece) -> Iterator[Piece]:
        if piece.name not in self._windows:
            yield replace(piece, name=self.name(piece.name))
        elif all(piece.box):
            yield from filter(None, (window.crop(piece) for window in self._windows[piece.name]))


class KeepViews(TorchFunctionMode):
    """Drops the copies that are only made so that a tensor can be written to a file."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in (torch.Tensor.contiguous, torch.Tensor.clone, torch.clone):
            return args[0]
        return (torch.Tensor.reshape if func is torch.Tensor.view else func)(*args, **(kwargs or {}))


def views_of(model: torch.nn.Module, shapes: Mapping[str, Shape]) -> dict[str, dict[str, torch.Tensor]]:
    """For each live tensor, the checkpoint's tensors that are views of it. Empty if there is nothing to convert."""
    loading = sys.modules.get("transformers.core_model_loading")
    # FSDP2 and users make subclasses, but the conversions go by the name of the original.
    kind = next((kind for kind in type(model).__mro__ if kind.__module__.startswith("transformers.models.")), None)
    if loading is None or kind is None or not isinstance(model, sys.modules["transformers"].PreTrainedModel):
        return {}
    # A new instance has no wrappers, and does not remember which checkpoint it came from, so both sides find the same.
    with torch.device("meta"):
        plain = kind(copy.deepcopy(model.config))
        live = {name: torch.empty(shape) for name, shape in shapes.items()}
    plain._weight_conversions = conversions_from_the_hub(plain, loading)
    with KeepViews():
        saved = loading.revert_weight_conversion(plain, dict(live))
    owners = {tensor.untyped_storage()._cdata: name for name, tensor in live.items()}
    views: dict[str, dict[str, torch.Tensor]] = {name: {} for name in live}
    for name, view in saved.items():
        if owner := owners.get(view.untyped_storage()._cdata):
            views[owner][name] = view
    return views


def conversions_from_the_hub(model: Any, loading: Any) -> list[Any]:
    from transformers.conversion_mapping import get_model_conversion_mapping

    # A change of prefix only lets a backbone's checkpoint load into a whole model, or the reverse.
    optional = getattr(loading, "PrefixChange", ())
    conversions = copy.deepcopy(get_model_conversion_mapping(model, add_legacy=False))
    for operation in (one for conversion in conversions for one in getattr(conversion, "operations", ())):
        # transformers reads Qwen3-VL's experts either way round, and saves them as it holds them. Engines read only
        # the hub's way.
        if getattr(operation, "check_dims", False):
            operation.check_dims = False
    return [conversion for conversion in conversions if not isinstance(conversion, optional)]
