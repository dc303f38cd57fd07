"""The source and the sink for a module: plain, with DTensor parameters, or under FSDP."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import torch

from reshard._config import config_text, is_of_transformers
from reshard._endpoints import Sink, Source
from reshard._errors import InputError
from reshard._layout import Buffer, Offer
from reshard._torch.gpu import gpu_of
from reshard._torch.hub import HubNames
from reshard._torch.inventory import Inventory
from reshard._torch.tree import unwrap


class ModuleSource(Source):
    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model
        self._aliases: dict[str, str] = {}

    @cached_property
    def _inventory(self) -> Inventory:
        return Inventory(self._model)

    @cached_property
    def _float_buffers(self) -> list[tuple[int, torch.dtype]]:
        slots = enumerate(self._inventory.slots, len(self._inventory.units))
        return [(place, slot.dtype) for place, slot in slots if slot.is_buffer and slot.dtype.is_floating_point]

    def describe(self) -> Sequence[Buffer]:
        buffers = self._inventory.describe()
        hub = HubNames(self._model, buffers, self._inventory.aliases)
        self._aliases = {hub.name(alias): hub.name(name) for alias, name in self._inventory.aliases.items()}
        return [hub.translate(buffer) for buffer in buffers]

    def aliases(self) -> Mapping[str, str]:
        return self._aliases

    def acquire(self, version: int) -> Sequence[torch.Tensor]:
        self._inventory = self._inventory.current()
        tensors = self._inventory.tensors()
        # FSDP1's mixed precision casts buffers for good at the first forward, and its state dict casts copies back.
        for place, dtype in self._float_buffers if self._inventory.units else ():
            tensors[place] = tensors[place].detach().to(dtype)
        return tensors

    def _gpu(self) -> int | None:
        return gpu_of(self._model)


class ModuleSink(Sink):
    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model

    def describe(self, offer: Offer) -> Sequence[Buffer]:
        self._inventory = inventory = Inventory(self._model)
        if inventory.units:
            raise InputError("a module under FSDP1 can send, but not receive")
        for slot in inventory.slots:
            if slot.extent() != math.prod(slot.local_shape):
                raise InputError(f"{slot.name} has the strides {slot.strides}, so its elements have gaps or overlap")
        buffers = inventory.describe()
        hub = HubNames(self._model, buffers, inventory.aliases)

        # A tensor that is tied on either side may be offered under any of its names.
        offered = dict(offer.aliases)
        for alias, first in inventory.aliases.items():
            if hub.name(first) not in offer.tensors:
                offered.setdefault(hub.name(first), offer.aliases.get(hub.name(alias), hub.name(alias)))
        for alias, first in inventory.aliases.items():
            one, other = (offered.get(hub.name(name), hub.name(name)) for name in (alias, first))
            if hub.name(alias) in offer.aliases and one != other:
                raise InputError(f"{alias} is tied to {first} in the engine, but to {one} in the trainer")
        return [rename(hub.translate(buffer), offered) for buffer in buffers]

    def begin(self, version: int) -> Sequence[torch.Tensor]:
        return self.weights()

    def weights(self) -> Sequence[torch.Tensor]:
        self._inventory = self._inventory.current()
        return self._inventory.tensors()

    def _gpu(self) -> int | None:
        return gpu_of(self._model)

    def _config(self) -> str | None:
        config = getattr(unwrap(self._model), "config", None)
        return config_text(config) if is_of_transformers(config) else None


def rename(buffer: Buffer, names: Mapping[str, str]) -> Buffer:
    if not any(piece.name in names for piece in buffer.pieces):
        return buffer
    return replace(buffer, pieces=[replace(piece, name=names.get(piece.name, piece.name)) for piece in buffer.pieces])
