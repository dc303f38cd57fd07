"""torch_memory_saver for host memory. What was allocated in a region loses its contents when that is paused."""

import contextlib
import weakref
from collections import defaultdict

import torch
from sglang.srt.utils.torch_memory_saver_adapter import _TorchMemorySaverAdapterNoop
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

NAN = 0xFF  # A byte of it, in every floating-point type.


def storages(values):
    tensors = (value for value in tree_leaves(values) if isinstance(value, torch.Tensor))
    return [tensor.untyped_storage() for tensor in tensors if tensor.is_cpu and not tensor.is_sparse]


class Allocations(TorchDispatchMode):
    def __init__(self, found):
        super().__init__()
        self.found = found

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        result = operator(*arguments, **keywords or {})
        if not any(output.alias_info for output in operator._schema.returns):
            self.found.update(storages(result))
        return result


class MemorySaver(_TorchMemorySaverAdapterNoop):
    enabled = True

    def __init__(self):
        self.regions = defaultdict(weakref.WeakSet)
        self.backed_up = set()
        self.paused = {}  # For each tag, the backups of its storages.

    @contextlib.contextmanager
    def region(self, tag, enable_cpu_backup=False):
        if enable_cpu_backup:
            self.backed_up.add(tag)
        with Allocations(self.regions[tag]):
            yield

    def pause(self, tag):
        assert tag not in self.paused, f"{tag} is paused already"
        self.paused[tag] = [(storage, storage.clone()) for storage in self.regions[tag] if tag in self.backed_up]
        self.spoil(tag)

    def resume(self, tag):
        self.spoil(tag)  # Whatever was written meanwhile had no memory to go to.
        for storage, backup in self.paused.pop(tag):
            storage.copy_(backup)

    def spoil(self, tag):
        for storage in self.regions[tag]:
            storage.fill_(NAN)
