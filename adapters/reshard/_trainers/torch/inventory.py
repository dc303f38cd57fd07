from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel

from reshard._core import ModuleStructure, look_up, look_up_local
from reshard._errors import InputError
from reshard._layout import Buffer
from reshard._trainers.torch.fsdp1 import Unit, check_wrapped
from reshard._trainers.torch.fsdp2 import fsdp2_modules
from reshard._trainers.torch.slot import Slot, identity
from reshard._trainers.torch.tree import walk
from reshard._utils.cuda import join_streams

# Older models store these, though they follow from the config.
DERIVED = ("inv_freq", "cos_cached", "sin_cached")
PLAIN = torch.Tensor, torch.nn.Parameter


class Inventory:
    """A module's parameters and persistent buffers, under the names that it has when nothing wraps it."""

    def __init__(self, root: torch.nn.Module) -> None:
        modules = list(walk(root))
        prefixes = {module: prefix for prefix, module in reversed(modules)}
        self.fsdp2 = fsdp2_modules(root)
        self._settle()
        self._structure = ModuleStructure(list(prefixes))
        wrappers = dict.fromkeys(module for _, module in modules if isinstance(module, FullyShardedDataParallel))
        self._fsdp = [*wrappers, *self.fsdp2]
        self.units = [Unit(wrapper._handle, prefixes) for wrapper in wrappers if wrapper._handle]
        self.aliases = {alias: name for unit in self.units for alias, name in unit.aliases.items()}
        self.slots: list[Slot] = []
        self._ties: list[tuple[Slot, Slot]] = []

        managed = {place for unit in self.units for place in unit.managed}
        check_wrapped(prefixes, self.units, managed)
        firsts: dict[Hashable, Slot] = {}
        for prefix, module in modules:
            for table in module._parameters, module._buffers:
                for key, tensor in table.items():
                    is_buffer = table is module._buffers
                    if tensor is None or (module, key) in managed or (self.units and key == "_flat_param"):
                        continue
                    if is_buffer and (key in module._non_persistent_buffers_set or key in DERIVED):
                        continue
                    slot = Slot(prefix + key, table, key, is_buffer)
                    first = firsts.setdefault(identity(tensor), slot)
                    if first is slot:
                        self.slots.append(slot)
                    else:
                        self.aliases[slot.name] = first.name
                        self._ties.append((slot, first))
        self._tables = [slot.table for slot in self.slots]
        self._keys = [slot.key for slot in self.slots]
        self._specs = [slot.spec for slot in self.slots]
        self._strided = [index for index, slot in enumerate(self.slots) if slot.strides]
        indirect = [slot for slot in self.slots if slot.spec or slot.strides]
        self._indirect = [slot.table for slot in indirect], [slot.key for slot in indirect]
        self._has_indirect = bool(indirect)
        self._view_names = [slot.name for slot in (*indirect, *(alias for alias, _ in self._ties))]
        self._view_names += [name for unit in self.units for name in unit.views()[0]]

    def describe(self) -> list[Buffer]:
        return [*(unit.describe() for unit in self.units), *(slot.describe(bool(self.fsdp2)) for slot in self.slots)]

    def trained_names(self) -> list[str]:
        """Of the parameters that now require a gradient."""
        names = [slot.name for slot in self.slots if slot.table[slot.key].requires_grad]
        return names + [name for unit in self.units for name in unit.trained_names()]

    def is_current(self) -> bool:
        """False once a module has been replaced, or has gained or lost a child or a tensor."""
        return self._structure.is_current()

    def stamp(self) -> int | None:
        """After `is_current`: the same for as long as tensors() gives the same objects, if that is quick to tell."""
        return None if self._has_indirect else self._structure.tensors

    def tensors(self) -> list[torch.Tensor]:
        """One for each of describe()'s buffers, as they are now."""
        self._settle()
        join_streams(stream_holders(self._fsdp))
        for alias, first in self._ties:
            if identity(alias.tensor()) != identity(first.tensor()):
                raise InputError(f"{alias.name} was tied to {first.name} at first, but is no longer")
        tensors = self._local_tensors()
        tensors[:0] = [unit.shard() for unit in self.units]
        return tensors

    def views(self) -> tuple[list[str], list[torch.Tensor]]:
        """The names and the objects through which tensors() are written, where those count their own writes."""
        tensors = look_up(*self._indirect)
        tensors += [alias.table[alias.key] for alias, _ in self._ties]
        for unit in self.units:
            tensors += unit.views()[1]
        return self._view_names, tensors

    def _local_tensors(self) -> list[torch.Tensor]:
        """The slots' tensors. This runs in every update, so C++ takes the usual case, in which no spec is new."""
        tensors = look_up_local(self._tables, self._keys, self._specs, PLAIN)
        if tensors is None:
            tensors = [slot.tensor() for slot in self.slots]
            self._specs = [getattr(tensor, "_spec", None) for tensor in look_up(self._tables, self._keys)]
        for index in self._strided:
            tensors[index] = self.slots[index].tensor()
        return tensors

    def _settle(self) -> None:
        # After a forward with no backward, FSDP2 leaves gathered tensors in the modules. This does not communicate.
        for module in self.fsdp2:
            module.reshard()


def stream_holders(wrapped: Iterable[Any]) -> Iterator[object]:
    """The objects in which FSDP keeps its side streams. A root makes them in its first forward, for all below."""
    for module in wrapped:
        state = module._get_fsdp_state() if isinstance(module, FSDPModule) else module
        if state._is_root:
            yield getattr(state, "_comm_ctx", state)
