"""The payloads of SGLang's update_weights_from_tensor. Making them takes nothing from SGLang itself."""

import math
import pickle
import shutil
from collections.abc import Iterable, Sequence
from itertools import accumulate
from types import SimpleNamespace
from typing import Any

import torch
from torch.multiprocessing import reductions

from reshard import Group, SystemError, TensorInfo

_ALIGNMENT = 64
_DEVICE_ARGUMENT = 6  # Of torch's rebuild_cuda_tensor.


class _Call:
    """Is unpickled as `function(*arguments)`."""

    def __init__(self, function: Any, *arguments: Any) -> None:
        self._call = (function, arguments)

    def __reduce__(self) -> tuple[Any, tuple[Any, ...]]:
        return self._call


def _allocate(size: int, gpu: int | None) -> torch.Tensor:
    if gpu is not None:
        return torch.empty(size, dtype=torch.uint8, device=torch.device("cuda", gpu))
    # torch's default, a descriptor, opens only in processes that have our multiprocessing key. A name opens in any,
    # and torch's manager process removes it even if we are killed.
    free = shutil.disk_usage("/dev/shm").free
    if size > free:
        raise SystemError(
            f"a group needs {size} bytes of /dev/shm, which has {free} free: enlarge that, make the groups smaller, "
            'or use Options(transport="network")'
        )
    storage = torch.UntypedStorage._new_using_filename_cpu(size)
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)


def _aligned(size: int) -> int:
    return math.ceil(size / _ALIGNMENT) * _ALIGNMENT


def private_bytes(tensors: Iterable[tuple[str, torch.Tensor | TensorInfo]]) -> int:
    return sum(_aligned(math.prod(t.shape) * t.dtype.itemsize) for name, t in tensors if _is_private(name))


def _is_private(name: str) -> bool:
    """Whether each rank needs its own copy. gpt-oss's loader zeroes a bias in place on all ranks but the first."""
    return "bias" in name


class Bucket:
    """The flat buffer that an engine's ranks read, from shared memory or as part of the request.

    In shared memory they all read one copy of the group. After it come further copies of what a loader may change.
    With a `gpu` it is there, and never reused: SGLang answers while its reads are only queued, and PyTorch's allocator
    keeps the memory until every rank has finished them and let go.
    """

    def __init__(self, ranks: int, *, shared: bool, reused: bool, gpu: int | None = None) -> None:
        self.gpu = gpu
        self._ranks = ranks
        self._shared = shared
        self._reused = reused and gpu is None
        self._memory: torch.Tensor | None = None

    def lend(self, size: int, private: int) -> torch.Tensor | None:
        """Memory for groups of up to `size` bytes, which `payloads` then need not copy."""
        return self._reserve(size, private)[:size] if self._shared and self._reused else None

    def pack(self, tensors: Sequence[tuple[str, torch.Tensor]]) -> Group:
        *offsets, end = accumulate((_aligned(tensor.nbytes) for _, tensor in tensors), initial=0)
        flat = self._reserve(end, private_bytes(tensors))[:end]
        views = []
        for (name, tensor), offset in zip(tensors, offsets, strict=True):
            view = flat[offset : offset + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
            views.append((name, view.copy_(tensor.detach())))
        return Group(flat, views, offsets)

    def payloads(self, group: Group) -> list[bytes]:
        """A pickle for each rank, which must load it once, and be done before the next group is put in place."""
        size, private = group.flat.numel(), private_bytes(group)
        memory = self._memory
        if memory is None or memory.data_ptr() != group.flat.data_ptr() or len(memory) < self._room(size, private):
            memory = self._reserve(size, private)
            memory[:size] = group.flat
        metadata = [_metadata(name, tensor, at) for (name, tensor), at in zip(group, group.offsets, strict=True)]
        if not self._shared:
            return [_by_value(memory, metadata)] * self._ranks

        payloads, end = [], _aligned(size)
        copied = [(index, name, tensor) for index, (name, tensor) in enumerate(group) if _is_private(name)]
        for rank in range(self._ranks):
            for index, name, tensor in copied if rank else ():
                memory[end : end + tensor.nbytes] = tensor.reshape(-1).view(torch.uint8)
                metadata[index] = _metadata(name, tensor, end)
                end += _aligned(tensor.nbytes)
            payloads.append(pickle.dumps({"flattened_tensor": _handle(memory), "metadata": metadata}))
        return payloads

    def free(self) -> None:
        self._memory = None

    def _room(self, size: int, private: int) -> int:
        return _aligned(size) + (private * (self._ranks - 1) if self._shared else 0)

    def _reserve(self, size: int, private: int) -> torch.Tensor:
        room = self._room(size, private)
        if not self._shared:
            self._memory = torch.zeros(room, dtype=torch.uint8, device="cpu")  # A pickle takes the whole storage.
        elif self._memory is None or len(self._memory) < room or not self._reused:
            self._memory = None
            self._memory = _allocate(max(room, _ALIGNMENT), self.gpu)
        return self._memory


def _metadata(name: str, tensor: torch.Tensor, start: int) -> SimpleNamespace:
    size = tensor.nbytes
    return SimpleNamespace(
        name=name, shape=tuple(tensor.shape), dtype=tensor.dtype, start_idx=start, end_idx=start + size, numel=size
    )


def _load_from_bytes() -> None:
    """Stands for torch.storage's function of this name. Importing Megatron swaps that for one which SGLang dies of."""


def _by_value(memory: torch.Tensor, metadata: list[SimpleNamespace]) -> bytes:
    storage = _Call(_load_from_bytes, *memory._typed_storage().__reduce__()[1])
    tensor = _Call(torch._utils._rebuild_tensor, storage, 0, memory.shape, (1,))
    # In this protocol a function's module is a line of text, and it comes before the bytes.
    payload = pickle.dumps({"flattened_tensor": tensor, "metadata": metadata}, protocol=3)
    return payload.replace(f"{__name__}\n".encode(), b"torch.storage\n", 1)


def text_payload(text: str) -> bytes:
    """A custom loader is given named tensors, so a message to it travels as the name of an empty one."""
    return pickle.dumps([(text, _Call(torch.Tensor))])


def _handle(memory: torch.Tensor) -> _Call:
    """For one reader. On a GPU, it also has that reader wait for what is now on the current stream."""
    if memory.is_cuda:
        rebuild, (*arguments,) = reductions.reduce_tensor(memory)
        # SGLang's ranks may number the GPUs otherwise, and so take a UUID.
        arguments[_DEVICE_ARGUMENT] = str(torch.cuda.get_device_properties(memory.device).uuid)
        return _Call(rebuild, *arguments)
    storage: Any = memory.untyped_storage()
    opened = _Call(reductions.rebuild_storage_filename, torch.UntypedStorage, *storage._share_filename_cpu_())
    storage._shared_incref()  # The reader takes this count over.
    typed = _Call(reductions.rebuild_typed_storage, opened, torch.uint8)
    return _Call(reductions.rebuild_tensor, torch.Tensor, typed, (0, memory.shape, (1,), False))
