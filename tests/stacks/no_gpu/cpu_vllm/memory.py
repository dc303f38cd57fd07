"""Host memory under vLLM's own allocator for sleep, which decides what is kept and what is discarded."""

import contextlib
import ctypes
import gc
import sys
import weakref
from types import SimpleNamespace

import torch
from vllm import device_allocator
from vllm.v1.worker import gpu_worker

sys.modules["vllm.cumem_allocator"] = None  # It is compiled, and needs the driver.
from vllm.device_allocator import cumem  # noqa: E402


def _spoil(device, size, address, handle):
    """Every float becomes NaN. Mapping does it too, so what was written during sleep is lost."""
    ctypes.memset(address, 0xFF, size)


cumem.cumem_available = True
cumem.python_create_and_map = cumem.python_unmap_and_release = _spoil
cumem.libcudart = SimpleNamespace(cudaMemcpy=ctypes.memmove)
device_allocator.get_mem_allocator_instance = gpu_worker.get_mem_allocator_instance = cumem.CuMemAllocator.get_instance


def _storages():
    tensors = (one for one in gc.get_objects() if issubclass(type(one), torch.Tensor))
    storages = (one.untyped_storage() for one in tensors if one.is_cpu and one.layout == torch.strided)
    return {storage.data_ptr(): storage for storage in storages if storage.nbytes()}


@contextlib.contextmanager
def pool(tag):
    """Each tensor that is made inside, and outlives it, becomes an allocation with that tag."""
    before = _storages()
    yield
    gc.collect()
    allocator = cumem.CuMemAllocator.get_instance()
    allocations = allocator.pointer_to_data
    for address, storage in _storages().items():
        if address not in before:
            allocations[address] = device_allocator.AllocationData((0, storage.nbytes(), address, 0), tag)
            weakref.finalize(storage, allocations.pop, address)

    def snapshot():
        return [{"address": one, "blocks": [{"address": one, "state": "active_allocated"}]} for one in allocations]

    allocator.allocator_and_pools[tag] = [(SimpleNamespace(snapshot=snapshot), None)]
