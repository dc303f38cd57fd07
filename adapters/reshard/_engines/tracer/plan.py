"""Decides from a trace how each tensor travels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from math import prod

import torch

from reshard._engines.model import ModelAdapter
from reshard._engines.tracer.trace import Trace
from reshard._engines.tracer.weights import Layer, Weight, clusters
from reshard._errors import InputError, some_of
from reshard._layout import Box, Buffer, Offer, Piece, row_major
from reshard._tracing.contents import Block
from reshard._tracing.geometry import Axis, TooScatteredError, regions, runs, volume
from reshard._tracing.recorder import SCATTERED
from reshard._transfer.whole_tensors import CASTABLE
from reshard._utils.overflow import narrowest


@dataclass(frozen=True)
class WholeTensor:
    """A tensor that goes through the engine's loader."""

    name: str  # As the loader knows it.
    layers: Sequence[Layer]  # Those that it writes to.
    bundle: Sequence[str]  # The tensors that the loader must get in the same call.
    is_only_copied: bool  # The loader only copies from it.
    dtype: torch.dtype | None  # The narrowest that the loader may cast it to.


@dataclass(frozen=True)
class CheckUnit:
    """Tensors that travel as shards, and the weights that they make up. No other shards reach those layers."""

    tensors: Mapping[str, str]  # The loader's names, in order, each with the offered tensor behind it.
    layers: Sequence[Layer]
    buffers: Mapping[Weight, Buffer]


@dataclass
class LoadPlan:
    """How each weight of a rank is written in an update."""

    offer: Offer = field(default_factory=lambda: Offer({}))
    buffers: list[Buffer] = field(default_factory=list)
    direct: list[Weight] = field(default_factory=list)  # One for each buffer with the delivery "shards".
    buffered: dict[str, tuple[Layer, Weight]] = field(default_factory=dict)  # Shards of a layer with another form.
    wholes: dict[str, WholeTensor] = field(default_factory=dict)  # These and the last are by their buffers' names.
    layers: list[Layer] = field(default_factory=list)  # Those that an update writes to.
    read_layers: list[Layer] = field(default_factory=list)  # Those that any call of the loader may read.
    units: list[CheckUnit] = field(default_factory=list)  # What a check goes through, if there is to be one.
    loaded: list[Weight] = field(default_factory=list)  # Those that the loader writes.
    written: set[Weight] = field(default_factory=set)  # Those, and the ones that get shards.
    padding: dict[Weight, Sequence[Box]] = field(default_factory=dict)  # What the loader is known to leave out.
    unverified: dict[Weight, Sequence[Box]] = field(default_factory=dict)  # What an update must see it write.
    optional: dict[Weight, torch.Tensor] = field(default_factory=dict)  # The values of those that nothing writes.
    fallbacks: dict[str, str] = field(default_factory=dict)  # For Sink.fallback_reasons.
    reads: dict[str, bool] = field(default_factory=dict)  # For Sink.loader_reads.
    left: set[str] = field(default_factory=set)  # For Sink.left_unchanged.


def index_of(box: Box) -> tuple[slice, ...]:
    return tuple(slice(side.start, side.stop) for side in box)


@cache
def _is_one_cast(casts: tuple[torch.dtype, ...]) -> bool:
    """Whether going through these types gives the same bits as the core's cast from the first to the last."""
    if len(set(casts)) == 1:
        return True
    rounded = [dtype for dtype in casts[1:-1] if dtype != torch.float32]
    while rounded and rounded[0] == casts[0]:
        del rounded[0]
    return set(casts).issubset(CASTABLE) and set(rounded) <= {casts[-1]}


def _has_values(tensor: torch.Tensor) -> bool:
    return bool((tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor).any())


def _refuse_uneven_stack(weight: Weight, holes: Sequence[Box]) -> None:
    """Stacked experts are padded alike, so one with more left out lacks a tensor."""
    if weight.form.dim() != 3:
        return
    left_out = [0] * len(weight.form)
    for hole in holes:
        for index in hole[0]:
            left_out[index] += volume(hole[1:])
    if min(left_out) != max(left_out):
        worst = left_out.index(max(left_out))
        raise InputError(f"none of the trainer's tensors is loaded into part of {weight.name}[{worst}]")


class Planner:
    """Makes its `plan` as it is built. Raises InputError if the trainer's tensors do not fit the model."""

    def __init__(
        self, adapter: ModelAdapter, layers: Sequence[Layer], offer: Offer, trace: Trace, level: int, check: bool
    ) -> None:
        self._adapter, self._offer, self._trace, self._level = adapter, offer, trace, level
        self.plan = LoadPlan(offer)
        self._layer_of = {weight: layer for layer in layers for weight in layer.weights}
        self._writers = {weight: set(contents.sources) for weight, contents in trace.contents.items()}
        self._shards: dict[Weight, Buffer] = {}
        self._reasons = dict(trace.recorder.fallback_reasons)

        self._read_weights()
        self._targets: dict[str, list[Weight]] = {}
        for weight, writers in self._writers.items():
            for name in writers:
                self._targets.setdefault(name, []).append(weight)
        self._not_copied = set(self._reasons)
        self._list_reads()
        self._spread_reasons()
        self.plan.fallbacks = {name: self._reasons[name] for name in trace.names if name in self._reasons and level > 2}
        self.plan.layers = loaded = [layer for layer in layers if not self.plan.written.isdisjoint(layer.weights)]
        for layer in loaded:
            self._check_layer(layer)
        # Layers that `only` leaves alone have buffers too: that is how the core knows that the update is partial.
        self._list_buffers(loaded)
        self._list_read_layers()
        self.plan.loaded = [
            weight for weight in self._writers if weight in self.plan.written and weight not in self._shards
        ]
        if check:
            self._list_units()

    def _read_weights(self) -> None:
        unwritten = []
        for weight, contents in self._trace.contents.items():
            blocks, holes = contents.visible()
            if not blocks and (not holes or weight.is_buffer or self._adapter.is_optional(weight.name)):
                if holes and not weight.is_buffer and weight.memory is not None:
                    self.plan.optional[weight] = (weight.memory if weight.form.is_meta else weight.form.data).clone()
                continue
            if not blocks and weight in self._trace.left:
                self.plan.left.add(self._trace.left[weight])
                continue
            self.plan.written.add(weight)
            reason = contents.fallback_reason
            if blocks and holes and self._adapter.is_padded(weight.form) and not self._trace.unfinished:
                _refuse_uneven_stack(weight, holes)
                self.plan.padding[weight] = holes
            elif holes and self._trace.unfinished:
                self.plan.unverified[weight] = holes
                self._writers[weight].update(self._trace.unfinished)
                reason = f"the loader was not seen to write all of {weight.name}"
            elif not blocks:
                unwritten.append(weight.name)
            elif holes:
                self._refuse_unless_padding(weight, blocks, holes)
                self.plan.padding[weight] = holes
                reason = reason or f"the loader writes only part of {weight.name}"
            if reason := reason or self._describe(weight, blocks, holes):
                if not self._writers[weight]:
                    raise InputError(f"{weight.name} is made from none of the trainer's tensors: {reason}")
                for name in self._writers[weight]:
                    self._reasons.setdefault(name, reason)
        if unwritten:
            raise InputError(f"none of the trainer's tensors is loaded into {some_of(unwritten)}")

    def _refuse_unless_padding(self, weight: Weight, blocks: Sequence[Block], holes: Sequence[Box]) -> None:
        """A hole is padding only if none of the weight's tensors would fit, and the loaded model has zeros there."""
        smallest = min(volume(block.region.box) for block in blocks)
        memory = weight.memory
        is_loaded = memory is not None and _has_values(memory)
        for hole in holes:
            if memory is not None and is_loaded:
                is_padding = not _has_values(memory[index_of(hole)])
            else:  # Nothing shows, as after sleep. Kernels pad stacked experts, and nothing else.
                is_padding = weight.form.dim() == 3
            if volume(hole) >= smallest or not is_padding:
                where = ", ".join(f"{side.start}:{side.stop}" for side in hole)
                raise InputError(f"none of the trainer's tensors is loaded into {weight.name}[{where}]")
        _refuse_uneven_stack(weight, holes)

    def _describe(self, weight: Weight, blocks: Sequence[Block], holes: Sequence[Box]) -> str | None:
        """Makes the weight's buffer, or says why there can be none."""
        shape = tuple(weight.form.shape)
        strides = row_major(shape)
        pieces, zeros = [], list(holes)
        for (box, first, steps), source, casts, _ in blocks:
            if source is None:
                zeros.append(box)
                continue
            if not _is_one_cast(casts):
                return f"the loader casts it from {' to '.join(str(dtype).removeprefix('torch.') for dtype in casts)}"
            name = self._trace.names[source]
            whole = tuple(self._offer.tensors[name].shape)
            start = sum(side.start * stride for side, stride in zip(box, strides, strict=True))
            try:
                parts = regions(whole, first, tuple(map(Axis, map(len, box), steps, strides)))
            except TooScatteredError:
                return SCATTERED
            pieces += [Piece(name, whole, part.box, start + part.offset, part.strides) for part in parts]
        self._shards[weight] = Buffer(weight.name, weight.form.dtype, shape, pieces, runs(shape, zeros))
        return None

    def _list_reads(self) -> None:
        reads, names = self.plan.reads, self._trace.names
        for contents in self._trace.contents.values():
            for (box, first, steps), source, *_ in contents.blocks:
                if source and not reads.get(names[source]):
                    last = first + sum((len(side) - 1) * step for side, step in zip(box, steps, strict=True))
                    reads[names[source]] = last + 1 == prod(self._offer.tensors[names[source]].shape)
        reads.update((names[name], True) for name in self._not_copied)

    def _spread_reasons(self) -> None:
        """A weight is written either by the core or by the loader, and so are tensors that it loads together."""
        partners: dict[str, list[str]] = {}
        for a, b in self._trace.recorder.load_together:
            partners.setdefault(a, []).append(b)
            partners.setdefault(b, []).append(a)
        if self._level < 3:
            self._reasons = dict.fromkeys([*self._targets, *self._reasons], "")
        pending = sorted(self._reasons)
        while pending:
            name = pending.pop()
            others = [(other, f"the loader needs it together with {name}") for other in sorted(partners.get(name, ()))]
            for weight in self._targets.get(name, ()):
                if weight in self._shards and self._shards[weight].pieces:
                    del self._shards[weight]
                    others += [(other, f"it shares {weight.name} with {name}") for other in self._writers[weight]]
            for other, reason in others:
                if other not in self._reasons:
                    self._reasons[other] = reason
                    pending.append(other)

    def _check_layer(self, layer: Layer) -> None:
        name = next(iter(layer.modules.values()))
        only = self._offer.only
        if only is not None and (layer.repacked or not layer.in_place):
            needed = {self._trace.names[source] for weight in layer.weights for source in self._writers[weight]}
            if needed.isdisjoint(only):
                self.plan.layers = [other for other in self.plan.layers if other is not layer]
            elif not needed <= only:
                raise InputError(f"the engine repacks {name}, so an update cannot leave out {min(needed - only)}")
        for weight in layer.weights:
            if self._trace.left.get(weight) in self.plan.left and (layer.repacked or not layer.in_place):
                raise InputError(f"the engine repacks {name}, so an update cannot leave out {weight.name}")
            has_values = weight in self.plan.written or weight.memory is not None or not weight.form.is_meta
            if weight.form.numel() and not has_values:
                raise InputError(f"the engine needs {weight.name} to repack {name}, and nothing supplies it")

    def _list_buffers(self, loaded: Sequence[Layer]) -> None:
        """Buffers of one layer come together, so that few layers are in their loaded form at a time."""
        plan, names = self.plan, self._trace.names
        place = {name: index for index, name in enumerate(names)}
        grouped: list[tuple[int, Buffer]] = []
        for layer in loaded:
            for weight in filter(self._shards.__contains__, layer.weights):
                if not self._shards[weight].pieces and layer not in plan.layers:
                    continue  # The core writes buffers of only zeros in every update.
                if layer.in_place:
                    plan.direct.append(weight)
                    plan.buffers.append(self._shards[weight])
                else:
                    first = min((place[name] for other in layer.weights for name in self._writers[other]), default=0)
                    plan.buffered[weight.name] = layer, weight
                    grouped.append((first, replace(self._shards[weight], delivery="tensors")))

        for bundle in clusters(names, self._trace.recorder.load_together):
            bundle = [name for name in bundle if name in self._reasons]
            for name in bundle:
                info, targets = self._offer.tensors[names[name]], self._targets.get(name, ())
                dtypes = {weight.form.dtype for weight in targets}
                is_only_copied = name not in self._not_copied
                # Where the loader would only round master weights, half the bytes need travel.
                # And it would let a bf16 overflow fp16 in silence.
                is_narrowed = info.dtype == torch.float32 or (info.dtype == torch.bfloat16 and torch.float16 in dtypes)
                is_rounded = is_only_copied and is_narrowed and len(dtypes) == 1
                buffer = Buffer.holding(names[name], info.shape, dtypes.pop() if is_rounded else info.dtype)
                buffer = replace(buffer, name=f"{name} (whole)", delivery="tensors", with_previous=name != bundle[0])
                layers = list(dict.fromkeys(self._layer_of[weight] for weight in targets))
                narrow = narrowest(weight.form.dtype for weight in targets)
                plan.wholes[buffer.name] = WholeTensor(name, layers, bundle, is_only_copied, narrow)
                grouped.append((place[bundle[0]], buffer))
        plan.buffers += [buffer for _, buffer in sorted(grouped, key=lambda pair: pair[0])]

    def _list_read_layers(self) -> None:
        """A loader that ends each call by deriving something must find those layers as it loaded them."""
        layer_of = {contents: self._layer_of[weight] for weight, contents in self._trace.contents.items()}
        readers: dict[Layer, set[str | None]] = {}
        for contents, loading in self._trace.recorder.reads:
            readers.setdefault(layer_of[contents], set()).add(loading)
        for layer in dict.fromkeys(self._layer_of.values()):
            own = {name for weight in layer.weights for name in self._writers[weight]}
            if own and not readers.get(layer, own) <= own:
                if layer not in self.plan.layers:
                    raise InputError(f"the loader derives other tensors from {min(own)}, so `only` cannot leave it out")
                self.plan.read_layers.append(layer)

    def _list_units(self) -> None:
        names = {name: offered for name, offered in self._trace.names.items() if name not in self._reasons}
        shards = [weight for weight in self._shards if self._writers[weight] <= names.keys()]
        links: list[tuple[str | Layer, str | Layer]] = [
            pair for pair in self._trace.recorder.load_together if set(pair) <= names.keys()
        ]
        links += [(name, self._layer_of[weight]) for name in names for weight in self._targets.get(name, ())]
        checked = {weight: self._shards[weight] for weight in shards if self._writers[weight]}
        items: list[str | Layer] = [*names, *dict.fromkeys(self._layer_of.values())]
        for cluster in clusters(items, links):
            layers = [item for item in cluster if isinstance(item, Layer)]
            if buffers := {weight: checked[weight] for one in layers for weight in one.weights if weight in checked}:
                tensors = {item: names[item] for item in cluster if isinstance(item, str)}
                self.plan.units.append(CheckUnit(tensors, layers, buffers))
