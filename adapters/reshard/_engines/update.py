"""One update of an engine's model, as a plan lays it out."""

from collections import Counter
from collections.abc import Sequence

import torch

from reshard import Group, InputError
from reshard._engines.audit import DerivedTensors, RepackTracker
from reshard._engines.model import ModelAdapter
from reshard._engines.tracer.check import check
from reshard._engines.tracer.plan import LoadPlan, WholeTensor, index_of
from reshard._engines.tracer.weights import Layer, Snapshot, Weight, names_of
from reshard._utils.cuda import finish, gpu_at
from reshard._utils.overflow import check_fits


class Snapshots:
    """The snapshots of a model and of its layers. They are slow to take, so they serve while they are current."""

    def __init__(self, model: torch.nn.Module, layers: Sequence[Layer]) -> None:
        self.model = Snapshot(names_of(model))
        self.layers = {layer: Snapshot(layer.modules) for layer in layers}


class ModelUpdate:
    """A layer is *open* while it has the parameters that its loader knows. Those lie in the live memory if that has
    their form. If not they get memory of their own, and the layer is repacked and closed as soon as it is complete.
    """

    def __init__(
        self, adapter: ModelAdapter, plan: LoadPlan, before: Snapshots, repacks: RepackTracker, derived: DerivedTensors
    ) -> None:
        self._adapter, self._plan = adapter, plan
        self._before, self._repacks, self._derived = before, repacks, derived
        self._open: dict[Layer, dict[Weight, torch.Tensor]] = {}
        self._awaited: Counter[Layer] = Counter()
        self._device = adapter.device()
        self._started = False

    def take(self, group: Group) -> None:
        self._start_once()
        wholes = []
        for name, tensor in group:
            if name in self._plan.wholes:
                wholes.append((self._plan.wholes[name], tensor))
                continue
            layer, weight = self._plan.buffered[name]
            # A copy, since repacking may change it or keep it, and a group's memory is used again.
            self._opened(layer)[weight].data.copy_(tensor)
            self._arrived(layer)
        if wholes:
            self._load(wholes)

    def commit(self) -> None:
        self._start_once()
        for layer in self._plan.layers:
            if layer in self._open:
                self._close(layer)
            elif layer.repacked and layer.is_as_loaded:
                self._repack(layer)
            elif layer.repacked and layer.in_place:
                self._close(layer)
        with self._derived.watching():
            self._adapter.finish()
        self._derived.find()
        self._before.model.keep_addresses()
        self._repacks.note_end()

    def abandon(self) -> None:
        self._before.model.restore_tensors()
        self._open.clear()

    def _start_once(self) -> None:
        """Runs once the shards are in place, which is before the first group."""
        if self._started:
            return
        self._started = True
        self._repacks.note_delivery(self._plan.direct)
        for weight, values in self._plan.optional.items():
            _memory_of(weight).copy_(values)
        self._awaited.update(layer for whole in self._plan.wholes.values() for layer in whole.layers)
        self._awaited.update(layer for layer, _ in self._plan.buffered.values())
        for layer in self._plan.read_layers:  # They stay open until the commit.
            self._opened(layer)
            self._awaited[layer] += 1
        if self._plan.units:
            # Before any real tensor goes through the loader, which then overwrites what it derived from random ones.
            check(self._adapter, self._plan)
            self._plan.units = []

    def _load(self, wholes: Sequence[tuple[WholeTensor, torch.Tensor]]) -> None:
        names = {whole.name for whole, _ in wholes}
        for whole, tensor in wholes:
            check_fits(whole.name, tensor, whole.dtype)
            if not names.issuperset(whole.bundle):
                raise InputError(f"the loader needs {', '.join(whole.bundle)} together, and they came apart")
            for layer in whole.layers:
                self._opened(layer)
        if wholes[0][1].is_cpu:  # SGLang loads those on other threads, whose streams would overtake ours.
            finish(gpu_at(self._device))
        # A loader that does more than copy might change a tensor or keep it.
        given = {whole.name: tensor if whole.is_only_copied else tensor.clone() for whole, tensor in wholes}
        with self._derived.watching(given.values()):
            self._adapter.load_weights(iter(given.items()))
        for whole, _ in wholes:
            for layer in whole.layers:
                self._arrived(layer)

    def _arrived(self, layer: Layer) -> None:
        self._awaited[layer] -= 1
        if not self._awaited[layer] and not layer.in_place:
            self._close(layer)

    def _opened(self, layer: Layer) -> dict[Weight, torch.Tensor]:
        if layer not in self._open:
            in_place = layer.in_place
            self._open[layer] = layer.install(lambda weight: self._memory_to_load(weight, in_place))
        return self._open[layer]

    def _memory_to_load(self, weight: Weight, in_place: bool) -> torch.Tensor:
        """Returns the memory for the loader to write a weight to."""
        if weight not in self._plan.written and weight.form.numel():
            return _memory_of(weight) if in_place else (weight.form if weight.memory is None else weight.memory).clone()
        if in_place:
            data = _memory_of(weight)
        else:
            data = torch.empty(weight.form.shape, dtype=weight.form.dtype, device=self._device)
        for box in self._plan.padding.get(weight, ()):
            data[index_of(box)].zero_()
        for box in self._plan.unverified.get(weight, ()):
            if data.is_floating_point():
                data[index_of(box)].fill_(torch.nan)
        return data

    def _close(self, layer: Layer) -> None:
        for weight in self._opened(layer):
            loaded = getattr(*weight.holders[0])
            for box in self._plan.unverified.get(weight, ()):
                if loaded.data[index_of(box)].float().isnan().any():
                    raise InputError(f"the trainer's tensors leave {weight.name} unwritten, or partly so")
        self._repack(layer)
        del self._open[layer]

    def _repack(self, layer: Layer) -> None:
        self._derived.find(layer.modules)
        for module in layer.repacked:
            self._adapter.repack(module)
        self._before.layers[layer].keep_addresses()


def _memory_of(weight: Weight) -> torch.Tensor:
    memory = weight.memory
    assert memory is not None, weight.name
    return memory
