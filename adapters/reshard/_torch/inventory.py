from collections.abc import Hashable

import torch
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.tensor import DTensor

from reshard._errors import InputError
from reshard._layout import Buffer
from reshard._torch.fsdp1 import Unit
from reshard._torch.slot import Slot, identity
from reshard._torch.tree import walk

# Older models store these, though they follow from the config.
DERIVED = ("inv_freq", "cos_cached", "sin_cached")
PLAIN = (torch.Tensor, torch.nn.Parameter)


class Inventory:
    """A module's parameters and persistent buffers, under the names that it has when nothing wraps it."""

    def __init__(self, root: torch.nn.Module) -> None:
        modules = list(walk(root))
        prefixes = {module: prefix for prefix, module in reversed(modules)}
        self._fsdp2 = [module for module in prefixes if isinstance(module, FSDPModule)]
        self._settle()
        wrappers = dict.fromkeys(module for _, module in modules if isinstance(module, FullyShardedDataParallel))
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

    def describe(self) -> list[Buffer]:
        return [*(unit.describe() for unit in self.units), *(slot.describe() for slot in self.slots)]

    def tensors(self) -> list[torch.Tensor]:
        """One for each of describe()'s buffers, as they are now."""
        self._settle()
        for alias, first in self._ties:
            if identity(alias.tensor()) != identity(first.tensor()):
                raise InputError(f"{alias.name} was tied to {first.name} at first, but is no longer")
        tensors = [unit.shard() for unit in self.units]
        for slot in self.slots:
            # The usual cases are spelled out, as this runs for every tensor in every update.
            tensor = slot.table.get(slot.key)
            if type(tensor) is DTensor and tensor._spec is slot.spec:
                tensor = tensor._local_tensor
            elif slot.spec is not None:
                tensor = None
            tensors.append(tensor if type(tensor) in PLAIN and not slot.strides else slot.tensor())  # type: ignore[arg-type]
        return tensors

    def _settle(self) -> None:
        # After a forward with no backward, FSDP2 leaves gathered tensors in the modules. This does not communicate.
        for module in self._fsdp2:
            module.reshard()
