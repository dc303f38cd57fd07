"""Runs an engine's loader on stand-ins, to see what it would do with the trainer's tensors."""

import contextlib
import math
import mmap
import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch

from reshard import InputError, Offer, TensorInfo
from reshard._engines.model import ModelAdapter
from reshard._engines.tracer.weights import Layer, Snapshot, Weight, names_of, tensors_of
from reshard._layout import Box
from reshard._tracing.contents import Contents
from reshard._tracing.geometry import intersect
from reshard._tracing.recorder import KEPT, READ, SIDE_EFFECT, Recorder, UntraceableError
from reshard._utils.sub_models import NESTINGS, Nesting

# How PyTorch words its refusals to get at the values of a meta tensor, outside of any operator.
_NO_VALUES = re.compile(r"\bmeta\b|unallocated storage|incompatible tensor type", re.IGNORECASE)


@dataclass(frozen=True)
class Scope:
    """The part of an engine's model that a trainer holds. By default that is all of it."""

    nesting: Nesting = NESTINGS[0]  # Gives the loader's name for one of the trainer's.
    # These may stay unwritten: the weights of towers and the like, by their names; and those that the Sender excludes.
    sub_models: Mapping[Weight, str] = field(default_factory=dict)
    excluded: Mapping[Weight, Sequence[Box]] = field(default_factory=dict)  # With where their tensors would lie.


def trace(adapter: ModelAdapter, layers: Sequence[Layer], offer: Offer, scope: Scope) -> "Trace":
    """Leaves the model as it was. If the loader rejects a tensor that is to be sent, raises InputError.

    Those that `only` leaves out are traced too, to see whether the engine holds them.
    """
    try:
        return _trace(adapter, layers, offer, scope, rejected=set())
    except InputError:
        if offer.only is None:
            raise
        names = {name: name for name in offer.tensors} | dict(offer.aliases)
        with running(adapter, layers, offer) as run:
            rejected = run.find_rejected(
                [(scope.nesting(one), name) for one, name in names.items() if name not in offer.only]
            )
        if not rejected:
            raise
    return _trace(adapter, layers, offer, scope, rejected)


def _trace(adapter: ModelAdapter, layers: Sequence[Layer], offer: Offer, scope: Scope, rejected: set[str]) -> "Trace":
    with running(adapter, layers, offer) as run:
        run.load({given: name for name in offer.tensors if (given := scope.nesting(name)) not in rejected})
        run.leave(scope)
        aliases = {given: name for one, name in offer.aliases.items() if (given := scope.nesting(one)) not in rejected}
        if aliases and run.leaves_weights_unwritten():
            run.load(aliases)
        run.find_rebound()
    run.finish()
    return run


@contextlib.contextmanager
def running(adapter: ModelAdapter, layers: Sequence[Layer], offer: Offer) -> Iterator["Trace"]:
    run = Trace(adapter, offer)
    snapshot = Snapshot(run.modules)
    containers = [
        (value, value.copy())
        for module in run.modules
        for value in vars(module).values()
        if type(value) in (list, dict)
    ]
    try:
        with torch.inference_mode(False), torch.no_grad():
            for layer in layers:
                run.installed |= layer.install(run.stand_in_for)
            yield run
    finally:
        for container, items in containers:
            container.clear()
            container.extend(items) if isinstance(container, list) else container.update(items)
        snapshot.restore()


def _lazy_zeros(info: TensorInfo) -> torch.Tensor:
    """Returns zeros that take no memory while they are only read."""
    count = math.prod(info.shape)
    pages = mmap.mmap(-1, max(count, 1) * info.dtype.itemsize, mmap.MAP_PRIVATE)
    return torch.frombuffer(pages, dtype=info.dtype)[:count].view(info.shape)


class Trace:
    """One run of the loader on stand-ins, and what that has shown."""

    def __init__(self, adapter: ModelAdapter, offer: Offer) -> None:
        self._adapter, self._offer = adapter, offer
        self.recorder = Recorder()
        self.contents: dict[Weight, Contents] = {}
        self.names: dict[str, str] = {}  # What the loader was given, in order, each with the offered tensor behind it.
        self.unfinished: list[str] = []  # Tensors whose loading was not seen to its end: they may write to anything.
        self.left: dict[Weight, str] = {}  # The weights that no update writes, each with the part that it is of.
        self._threads = threading.active_count()
        self._threaded = False
        self.modules = names_of(adapter.model)
        self.installed: dict[Weight, torch.Tensor] = {}

    def stand_in_for(self, weight: Weight) -> torch.Tensor:
        self.contents[weight] = Contents(tuple(weight.form.shape), weight.form.dtype, is_parameter=True)
        return self.recorder.stand_in(self.contents[weight])

    def leave(self, scope: Scope) -> None:
        """Follows `load`. What that has written is not left, whatever its name is."""
        for weight, boxes in scope.excluded.items():
            if not (sources := self.contents[weight].sources):
                self.left[weight] = weight.name
            elif any(intersect(hole, box) for hole in self.contents[weight].visible()[1] for box in boxes):
                raise InputError(
                    f"the engine joins {min(sources)} with an excluded tensor in {weight.name}; exclude both or neither"
                )
        if not any(self.contents[weight].sources for weight in scope.sub_models):
            self.left |= scope.sub_models

    def leaves_weights_unwritten(self) -> bool:
        return any(
            not (contents.blocks or weight.is_buffer or self._adapter.is_optional(weight.name))
            for weight, contents in self.contents.items()
            if weight.form.numel() and weight not in self.left
        )

    def load(self, names: Mapping[str, str]) -> None:
        self.names |= names
        recorder = self.recorder
        stand_ins = []
        for name, offered in names.items():
            info = self._offer.tensors[offered]
            stand_ins.append((name, recorder.stand_in(Contents.of_source(name, tuple(info.shape), info.dtype))))
        remaining = iter(stand_ins)
        while True:
            recorder.last_taken, recorder.has_taken_all = None, False
            taken: list[str] = []
            try:
                with recorder:
                    self._adapter.load_weights(self._feed(remaining, taken))
            except Exception as error:
                # After taking all its input, the loader may have stopped at any tensor.
                is_known = bool(taken) and not recorder.has_taken_all
                self._stopped(taken[-1:] if is_known else [*taken, *(name for name, _ in remaining)], error)
                if is_known:
                    continue
            return

    def find_rejected(self, names: Sequence[tuple[str, str]]) -> set[str]:
        """Bisects, since a loader that takes all its input first does not show where it stopped."""
        try:
            self.load(dict(names))
        except InputError:
            if half := len(names) // 2:
                return self.find_rejected(names[:half]) | self.find_rejected(names[half:])
            return {name for name, _ in names}
        return set()

    def _feed(
        self, stand_ins: Iterator[tuple[str, torch.Tensor]], taken: list[str]
    ) -> Iterator[tuple[str, torch.Tensor]]:
        for name, stand_in in stand_ins:
            self.recorder.last_taken = name
            taken.append(name)
            yield name, stand_in
            self._threaded |= threading.active_count() > self._threads
        self.recorder.has_taken_all = True

    def _stopped(self, names: Sequence[str], error: Exception) -> None:
        if isinstance(error, UntraceableError):
            reason = str(error)
        elif not isinstance(error, InputError) and _NO_VALUES.search(str(error)):
            reason = READ
        elif not isinstance(error, InputError) and self._takes_real(names):
            reason = f"the loader raised {type(error).__name__} on its stand-in"
        else:
            what = "the trainer's tensors"
            if len(names) == 1:
                what = f"{names[0]} of shape {list(self._offer.tensors[self.names[names[0]]].shape)}"
            kind = "" if isinstance(error, InputError) else f"{type(error).__name__}: "
            raise InputError(f"the engine's loader rejects {what}: {kind}{error}") from error
        self.recorder.force_fallback(names, reason)
        self.unfinished += names

    def _takes_real(self, names: Sequence[str]) -> bool:
        """Whether it was only the stand-ins that the loader failed on, and not their names or shapes."""
        self.recorder.last_taken, self.recorder.has_taken_all = None, False
        tensors = [(name, _lazy_zeros(self._offer.tensors[self.names[name]])) for name in names]
        try:
            with self.recorder:
                self._adapter.load_weights(self._feed(iter(tensors), []))
        except Exception as error:
            return isinstance(error, UntraceableError) or bool(_NO_VALUES.search(str(error)))
        return bool(names)

    def find_rebound(self) -> None:
        """Finds assignments such as `parameter.data = tensor`, which are no operators."""
        for weight, parameter in self.installed.items():
            for module, attribute in weight.holders:
                now = getattr(module, attribute, None)
                found = self.recorder.contents(now) if isinstance(now, torch.Tensor) else None
                ours = self.contents[weight]
                is_same = now is parameter and parameter.shape == weight.form.shape and parameter.is_contiguous()
                if found is not ours or not is_same:
                    ours.sources |= found.sources if found else set()
                    ours.fallback_reason = f"the loader replaces {weight.name}"
                    ours.blocks += Contents.of_source("", ours.shape, ours.dtype).blocks
        holders = {holder for weight in self.installed for holder in weight.holders}
        for module, attribute, value in tensors_of(self.modules):
            if value.is_meta and (module, attribute) not in holders and (found := self.recorder.contents(value)):
                self.recorder.force_fallback(found.sources, KEPT)
        self.recorder.end_recording()

    def finish(self) -> None:
        """Makes fallbacks for what the recorder could not attribute to a tensor."""
        recorder = self.recorder
        seen = set().union(*(contents.sources for contents in self.contents.values()))
        if recorder.has_side_effects:  # Any call of the loader will do.
            sizes = {name: math.prod(self._offer.tensors[self.names[name]].shape) for name in sorted(seen)}
            recorder.force_fallback(sorted(sizes, key=sizes.__getitem__)[:1], SIDE_EFFECT)
        if self._threaded and self.leaves_weights_unwritten():
            # A recorder sees one thread only.
            missed = [name for name in self.names if name not in seen]
            self._stopped(missed, UntraceableError("the loader works on other threads"))
