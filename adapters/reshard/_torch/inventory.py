from collections.abc import Hashable
from itertools import repeat, zip_longest
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel

from reshard._core import count_values, digest_of_values
from reshard._cuda import join_streams
from reshard._errors import InputError
from reshard._layout import Buffer
from reshard._torch.fsdp1 import Unit
from reshard._torch.gpu import stream_holders
from reshard._torch.slot import Slot, identity
from reshard._torch.tree import walk

# Older models store these, though they follow from the config.
DERIVED = ("inv_freq", "cos_cached", "sin_cached")
PLAIN = {torch.Tensor, torch.nn.Parameter}


class Inventory:
    """A module's parameters and persistent buffers, under the names that it has when nothing wraps it."""

    def __init__(self, root: torch.nn.Module) -> None:
        modules = list(walk(root))
        prefixes = {module: prefix for prefix, module in reversed(modules)}
        self._root = root
        self._parents = [module for module in prefixes if module._modules]
        self._members = list(prefixes)  # Kept, so that no other module can come to have the address of one.
        self._all_tables = [table for module in prefixes for table in (module._parameters, module._buffers)]
        self._fsdp2 = [module for module in prefixes if isinstance(module, FSDPModule)]
        self._settle()
        self._outline = self._sketch()
        wrappers = dict.fromkeys(module for _, module in modules if isinstance(module, FullyShardedDataParallel))
        self._fsdp = [*wrappers, *self._fsdp2]
        self.units = [Unit(wrapper._handle, prefixes) for wrapper in wrappers if wrapper._handle]
        self.aliases = {alias: name for unit in self.units for alias, name in unit.aliases.items()}
        self.slots: list[Slot] = []
        self._ties: list[tuple[Slot, Slot]] = []

        managed = {place for unit in self.units for place in unit.managed}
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

    def describe(self) -> list[Buffer]:
        return [*(unit.describe() for unit in self.units), *(slot.describe(bool(self._fsdp2)) for slot in self.slots)]

    def current(self) -> "Inventory":
        """Another one if a module has been replaced or given a tensor, which this one would not see."""
        if self._sketch() == self._outline:
            return self
        fresh = Inventory(self._root)
        known, found = ({slot.name for slot in inventory.slots} for inventory in (self, fresh))
        if changed := known ^ found:
            name = min(changed)
            what = "removed" if name in known else "added"
            raise InputError(
                f"{name} has been {what}, so the model has changed since it was connected; close and begin anew"
            )
        for old, new in zip_longest(self.describe(), fresh.describe()):
            if old != new:
                names = " or ".join(dict.fromkeys(buffer.name for buffer in (new, old) if buffer))
                raise InputError(f"the model has changed since it was connected, at {names}; close and begin anew")
        if untied := self.aliases.items() ^ fresh.aliases.items():
            raise InputError(f"the tie of {min(untied)[0]} has changed since connecting; close and begin anew")
        return fresh

    def tensors(self) -> list[torch.Tensor]:
        """One for each of describe()'s buffers, as they are now."""
        self._settle()
        join_streams(stream_holders(self._fsdp))
        for alias, first in self._ties:
            if identity(alias.tensor()) != identity(first.tensor()):
                raise InputError(f"{alias.name} was tied to {first.name} at first, but is no longer")
        return [*(unit.shard() for unit in self.units), *(self._quickly() or (slot.tensor() for slot in self.slots))]

    def _quickly(self) -> list[torch.Tensor] | None:
        """The slots' tensors, unless one is unusual. This runs in every update, so the loops are left to map()."""
        held = list(map(dict.get, self._tables, self._keys))
        specs = list(map(getattr, held, repeat("_spec"), repeat(None)))
        tensors: list[Any] = list(map(getattr, held, repeat("_local_tensor"), held))
        if specs != self._specs or not PLAIN.issuperset(map(type, tensors)):
            return None
        # Equal specs are slow to compare, unless they are the same objects.
        self._specs = specs
        for index in self._strided:
            tensors[index] = self.slots[index].tensor()
        return tensors

    def _sketch(self) -> tuple[int, int]:
        return digest_of_values([parent._modules for parent in self._parents]), count_values(self._all_tables)

    def _settle(self) -> None:
        # After a forward with no backward, FSDP2 leaves gathered tensors in the modules. This does not communicate.
        for module in self._fsdp2:
            module.reshard()
