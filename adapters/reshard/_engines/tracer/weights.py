"""A live model's weights, and how to show them to its loader as they were before post-processing."""

from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import torch

from reshard import InputError
from reshard._core import digest_of_values, fingerprints
from reshard._engines.model import ModelAdapter

T = TypeVar("T", bound=Hashable)


def clusters(items: Iterable[T], links: Iterable[tuple[T, T]]) -> list[list[T]]:
    """Groups `items` that are linked, however indirectly, and keeps their order."""
    parent = {item: item for item in items}

    def root(item: T) -> T:
        while parent[item] != item:
            parent[item] = parent[parent[item]]
            item = parent[item]
        return item

    for a, b in links:
        parent[root(a)] = root(b)
    found: dict[T, list[T]] = {}
    for item in parent:
        found.setdefault(root(item), []).append(item)
    return list(found.values())


def names_of(model: torch.nn.Module) -> dict[torch.nn.Module, str]:
    return {module: name for name, module in model.named_modules()}


def place_of(tensor: torch.Tensor) -> Hashable:
    """Returns a key that is equal for tensors that show the same memory in the same way."""
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


@dataclass(eq=False)
class Weight:
    """A parameter or persistent buffer as the loader knows it. Tied ones are one weight."""

    name: str
    form: torch.Tensor  # A tensor with its class, attributes, shape and type.
    live: torch.Tensor | None  # What the model has under that name now.
    is_buffer: bool
    holders: list[tuple[torch.nn.Module, str]] = field(default_factory=list)  # Its modules, and its name in each.

    @property
    def memory(self) -> torch.Tensor | None:
        """The live memory, if it has the form that the loader writes."""
        live = self.live
        fits = live is not None and (live.shape, live.dtype) == (self.form.shape, self.form.dtype)
        return live.data if live is not None and fits and live.is_contiguous() and not live.is_meta else None

    def is_in_model(self, modules: Container[torch.nn.Module]) -> bool:
        """Whether every place that held it still does, as when a head has not been untied."""
        first, *others = (getattr(module, name, None) if module in modules else None for module, name in self.holders)
        if not isinstance(first, torch.Tensor):
            return False
        place = place_of(first)
        return first is self.live and all(other is not None and place_of(other) == place for other in others)

    def install(self, data: torch.Tensor) -> torch.Tensor:
        """Puts `data` in the model, with the class and attributes that the loader expects."""
        parameter = torch.Tensor._make_subclass(type(self.form), data, False)
        parameter.__dict__.update(self.form.__dict__)
        for module, attribute in self.holders:
            for table in _tables_of(module):
                table.pop(attribute, None)
            _tables_of(module)[self.is_buffer][attribute] = parameter
        return parameter


@dataclass(eq=False)
class Layer:
    """Modules that share weights, and so are post-processed together. Nearly always it is one module."""

    modules: dict[torch.nn.Module, str]  # With their names.
    weights: list[Weight]
    repacked: list[torch.nn.Module]

    @property
    def in_place(self) -> bool:
        """Whether the live memory can take the weights as they are loaded."""
        return all(weight.memory is not None for weight in self.weights)

    @cached_property
    def is_as_loaded(self) -> bool:
        """Whether the modules have the very parameters that their loader knows, so that none need be installed."""
        held = {(module, name) for module in self.modules for name, _ in module.named_parameters(recurse=False)}
        known = {holder for weight in self.weights for holder in weight.holders}
        return held <= known and self.in_place and all(weight.form is weight.live for weight in self.weights)

    def install(self, data_of: Callable[[Weight], torch.Tensor]) -> dict[Weight, torch.Tensor]:
        """Leaves the modules with just the parameters that they had when loaded. A `Snapshot` undoes it."""
        for module in self.modules:
            for attribute in [name for name, value in module._parameters.items() if value is not None]:
                del module._parameters[attribute]
        return {weight: weight.install(data_of(weight)) for weight in self.weights}


def layers_of(adapter: ModelAdapter) -> list[Layer]:
    names = names_of(adapter.model)
    weights: dict[Hashable, Weight] = {}
    for module, prefix in names.items():
        forms = [(name, form, False) for name, form in adapter.as_loaded(module).items()]
        for name, buffer in module._buffers.items():
            if buffer is not None and name not in module._non_persistent_buffers_set:
                forms += [] if any(name == other for other, *_ in forms) else [(name, buffer, True)]
        for attribute, form, is_buffer in forms:
            live = getattr(module, attribute, None)
            live = live if isinstance(live, torch.Tensor) else None
            key = (module, attribute) if live is None else place_of(live) if live.data_ptr() else id(live)
            name = f"{prefix}.{attribute}".lstrip(".")
            weights.setdefault(key, Weight(name, form, live, is_buffer)).holders.append((module, attribute))

    owned: dict[torch.nn.Module, list[Weight]] = {module: [] for module in names}
    for weight in weights.values():
        owned[weight.holders[0][0]].append(weight)
    links = [(weight.holders[0][0], module) for weight in weights.values() for module, _ in weight.holders]
    return [
        Layer({module: names[module] for module in modules}, held, list(filter(adapter.repacks, modules)))
        for modules in clusters(names, links)
        if (held := [weight for module in modules for weight in owned[module]])
    ]


def _tables_of(module: torch.nn.Module) -> Sequence[dict[str, Any]]:
    return module._parameters, module._buffers, module.__dict__


def tensors_of(modules: Iterable[torch.nn.Module]) -> Iterator[tuple[torch.nn.Module, str, torch.Tensor]]:
    """Yields their parameters, buffers and plain attributes."""
    for module in modules:
        for table in _tables_of(module):
            yield from ((module, name, value) for name, value in table.items() if isinstance(value, torch.Tensor))


class Snapshot:
    """The attributes of some modules, and the memory of the tensors among them."""

    def __init__(self, modules: Mapping[torch.nn.Module, str]) -> None:
        self._modules = modules
        self._tables = {module: [dict(table) for table in _tables_of(module)] for module in modules}
        self._tensors = [
            (module, kind, attribute, value, value.data)
            for module, tables in self._tables.items()
            for kind, table in enumerate(tables)
            for attribute, value in table.items()
            if isinstance(value, torch.Tensor)
        ]
        self._live = [table for module in modules for table in (*_tables_of(module), module._modules)]
        self._objects = [value for *_, value, _ in self._tensors]
        self._marks = self._mark()

    def is_current(self) -> bool:
        """Whether all is as it was. This is quick, and may say no when it is."""
        return self._mark() == self._marks and None not in self._marks[1]

    def _mark(self) -> tuple[int, list[int | None]]:
        return digest_of_values(self._live), fingerprints(self._objects, torch.Tensor)

    def restore(self) -> None:
        """Puts every attribute back."""
        for module, tables in self._tables.items():
            for table, saved in zip(_tables_of(module), tables, strict=True):
                table.clear()
                table.update(saved)

    def restore_tensors(self) -> None:
        """Puts the old tensors back, at their old addresses, and takes away parameters that are new."""
        for module, tables in self._tables.items():
            module._parameters.clear()
            module._parameters.update(tables[0])
        for module, kind, attribute, tensor, memory in self._tensors:
            for other, table in enumerate(_tables_of(module)):
                if other != kind:
                    table.pop(attribute, None)
            _tables_of(module)[kind][attribute] = tensor
            if place_of(tensor) != place_of(memory):
                tensor.data = memory

    def keep_addresses(self) -> None:
        """Moves what is under each name now into the memory that was there, since CUDA graphs hold its address."""
        if self.is_current():
            return
        moves = []
        for module, _, attribute, _, memory in self._tensors:
            new = getattr(module, attribute, None)
            if not isinstance(new, torch.Tensor) or memory.is_meta or place_of(new) == place_of(memory):
                continue
            if (new.shape, new.dtype) != (memory.shape, memory.dtype):
                raise InputError(
                    f"{self._modules[module]}.{attribute} cannot stay at its address: it was {memory.dtype} "
                    f"{list(memory.shape)}, and the engine now makes it {new.dtype} {list(new.shape)}"
                )
            moves.append((memory, new))
        # A result may be a view of memory that is about to be written.
        written = {memory.untyped_storage().data_ptr() for memory, _ in moves}
        values = [new.data.clone() if new.untyped_storage().data_ptr() in written else new.data for _, new in moves]
        for (memory, new), value in zip(moves, values, strict=True):
            memory.copy_(value)
            if isinstance(new, torch.nn.Parameter):
                new.data = memory  # A kernel may have kept the new object.
        self.restore_tensors()
