"""The source and the sink for a module: plain, with DTensor parameters, or under FSDP."""

import math
from collections.abc import Container, Mapping, Sequence, Set
from dataclasses import replace
from itertools import chain
from operator import is_
from typing import NamedTuple

import torch
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel

from reshard._endpoints import Aftermath, Sink, Source
from reshard._errors import InputError
from reshard._layout import Buffer, Offer
from reshard._trainers.torch.fsdp2 import check_gathered, fsdp2_modules
from reshard._trainers.torch.hub import HubNames, kept_in_fp32
from reshard._trainers.torch.inventory import Inventory
from reshard._trainers.torch.matching import check_ties, pick, places_of
from reshard._trainers.torch.slot import identity
from reshard._trainers.torch.tree import unwrap
from reshard._utils.cuda import gpu_among, gpu_at
from reshard._utils.hf_config import config_text, is_of_transformers
from reshard._utils.overflow import check_fits
from reshard._utils.sub_models import left_unchanged, name_among


class Described(NamedTuple):
    buffers: Sequence[Buffer]
    aliases: Mapping[str, str]
    without_hub_form: Set[str] = frozenset()


class ModuleSource(Source):
    """It looks at the model anew whenever its modules have changed, and goes on if it then offers the same."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model
        self._described: Described | None = None

    def describe(self) -> Sequence[Buffer]:
        if self._described is None:
            self._refresh()
        assert self._described
        return self._described.buffers

    def aliases(self) -> Mapping[str, str]:
        return self._described.aliases if self._described else {}

    def without_hub_form(self) -> Set[str]:
        return self._described.without_hub_form if self._described else frozenset()

    def kept_in_fp32(self, dtype: torch.dtype) -> Set[str]:
        return kept_in_fp32(self._model, self.describe(), dtype)

    def acquire(self, version: int) -> Sequence[torch.Tensor]:
        self._refresh()
        tensors = pick(self._tensors(), self._places)
        # FSDP1's mixed precision casts buffers for good at the first forward, and its state dict casts copies back.
        for place in self._state if self._inventory.units else ():
            if (dtype := self.describe()[place].dtype).is_floating_point:
                check_fits(self.describe()[place].name, tensors[place], dtype)
                tensors[place] = tensors[place].detach().to(dtype)
        return tensors

    def parameter_views(self) -> tuple[Sequence[str], list[torch.Tensor]]:
        return self._inventory.views()

    def state_indices(self) -> Sequence[int]:
        return self._state

    def gpu_index(self) -> int | None:
        return gpu_of(self._model)

    def _refresh(self) -> None:
        if self._described and self._is_current():
            check_gathered(self._model, self._inventory.fsdp2)
        else:
            check_gathered(self._model, fsdp2_modules(self._model))
            self._inspect()

    def _is_current(self) -> bool:
        return self._inventory.is_current()

    def _inspect(self) -> None:
        inventory = Inventory(self._model)
        self._adopt(inventory, offer_of(self._model, inventory))

    def _adopt(self, inventory: Inventory, found: Described) -> None:
        """`found` has a buffer for each of `_tensors()`. It changes nothing if it raises."""
        described = self._described or found._replace(buffers=[buffer for buffer in found.buffers if buffer.pieces])
        check_ties(described.aliases, found.aliases)
        self._places = places_of(described.buffers, found.buffers)
        self._described, self._inventory = described, inventory
        state = {place for place, slot in enumerate(inventory.slots, len(inventory.units)) if slot.is_buffer}
        self._state = [index for index, place in enumerate(self._places) if place in state]

    def _tensors(self) -> list[torch.Tensor]:
        return self._inventory.tensors()


def offer_of(model: torch.nn.Module, inventory: Inventory) -> Described:
    buffers = inventory.describe()
    hub = HubNames(model, buffers, inventory.aliases)
    aliases = {hub.name(alias): hub.name(name) for alias, name in inventory.aliases.items()}
    return Described([hub.translate(buffer) for buffer in buffers], aliases, hub.without_hub_form)


class ModuleSink(Sink):
    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model
        self._begun: Sequence[torch.Tensor] = ()
        self._left: Set[str] = frozenset()

    def describe(self, offer: Offer) -> Sequence[Buffer]:
        inventory = Inventory(self._model)
        found, self._left = self._buffers_of(inventory, offer)
        self._offer, self._buffers = offer, [buffer for buffer in found if buffer.pieces]
        self._inventory, self._places = inventory, places_of(self._buffers, found)
        return self._buffers

    def begin(self, version: int) -> Sequence[torch.Tensor]:
        self._begun, self._stamp = self.weights(), self._inventory.stamp()
        return self._begun

    def commit(self, version: int) -> None:
        begun, self._begun = self._begun, ()
        if self._stamp is not None and self._inventory.is_current() and self._inventory.stamp() == self._stamp:
            return
        if not all(map(is_, weights := self.weights(), begun)):
            for buffer, new, old in zip(self._buffers, weights, begun, strict=True):
                if new is not old and identity(new) != identity(old):
                    raise InputError(f"{buffer.name} was replaced during the update; leave it alone until that ends")

    def abort(self, aftermath: Aftermath) -> None:
        self._begun = ()

    def weights(self) -> Sequence[torch.Tensor]:
        if not self._inventory.is_current():
            inventory = Inventory(self._model)
            check_ties(self._inventory.aliases, inventory.aliases)
            self._places = places_of(self._buffers, self._buffers_of(inventory, self._offer)[0])
            self._inventory = inventory
        return pick(self._inventory.tensors(), self._places)

    def left_unchanged(self) -> Set[str]:
        return self._left

    def _buffers_of(self, inventory: Inventory, offer: Offer) -> tuple[list[Buffer], set[str]]:
        """Returns one for each of the inventory's tensors, with no pieces if it is in the parts that are left."""
        if inventory.units:
            raise InputError("a module under FSDP1 can send, but not receive")
        for slot in inventory.slots:
            if slot.extent() != math.prod(slot.local_shape):
                raise InputError(f"{slot.name} has the strides {slot.strides}, so its elements have gaps or overlap")
        buffers, ties, _ = offer_of(self._model, inventory)
        held = {piece.name for buffer in buffers for piece in buffer.pieces}
        offered = offered_names(held | ties.keys(), ties, offer)
        left = left_unchanged(held - offered.keys(), offer.tensors, offer.excluded, self.config_json())
        for buffer in buffers if left and offer.only is None else ():
            names = {piece.name for piece in buffer.pieces}
            if (gone := names & left.keys()) and gone != names:
                raise InputError(
                    f"the engine joins {min(names - gone)} with the excluded {min(gone)} in {buffer.name}; "
                    "exclude both or neither"
                )
        return [as_offered(buffer, offered, left) for buffer in buffers], set(left.values())

    def gpu_index(self) -> int | None:
        return gpu_of(self._model)

    def config_json(self) -> str | None:
        config = getattr(unwrap(self._model), "config", None)
        return config_text(config) if is_of_transformers(config) else None


def offered_names(held: Set[str], ties: Mapping[str, str], offer: Offer) -> dict[str, str]:
    """Returns the trainer's tensor for each name that an engine has `held`, if there is one."""
    names = {name: name for name in offer.tensors} | dict(offer.aliases)
    places = {name: name_among(name, held) for name in names}
    offered = {place: names[name] for name, place in places.items() if place == name or place not in names}
    # A tensor that is tied on either side may be offered under any of its names.
    aliases = {places[alias] for alias in offer.aliases}
    for alias, first in ties.items():
        if alias in offered and offered.setdefault(first, offered[alias]) != offered[alias] and alias in aliases:
            raise InputError(f"{alias} is tied to {first} in the engine, but to {offered[alias]} in the trainer")
    return offered


def as_offered(buffer: Buffer, names: Mapping[str, str], left: Container[str]) -> Buffer:
    if all(piece.name in left for piece in buffer.pieces):
        return replace(buffer, pieces=())
    if all(names.get(piece.name) == piece.name for piece in buffer.pieces):
        return buffer
    return replace(buffer, pieces=[replace(piece, name=names.get(piece.name, piece.name)) for piece in buffer.pieces])


def gpu_of(model: torch.nn.Module) -> int | None:
    """FSDP knows it even while the parameters are offloaded."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            return gpu_at(module._get_fsdp_state()._device)
        if isinstance(module, FullyShardedDataParallel) and module.compute_device is not None:
            return gpu_at(module.compute_device)
    return gpu_among(chain(model.parameters(), model.buffers()))
