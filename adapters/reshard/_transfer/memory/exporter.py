from collections.abc import Iterator, Sequence

import torch
from torch.utils.dlpack import to_dlpack

from reshard._core import Addresses
from reshard._errors import InputError
from reshard._layout import Buffer
from reshard._transfer.memory.guard import Guard
from reshard._utils.tensors import why_freed, why_not_plain


class TensorExporter:
    """Tells C++ where a rank's tensors lie. Each is checked in every update, but exported only when it has moved."""

    def __init__(self, buffers: Sequence[Buffer], lent: Sequence[int], gpu: int | None = None) -> None:
        """`lent` are the places among `buffers` of those that have a tensor, on `gpu` or on the host."""
        self._gpu = gpu
        self._addresses = Addresses(len(buffers))
        self._places = lent
        self._buffers = [buffers[place] for place in lent]
        self._seen = bytes(8 * len(lent))

    def lend(self, guard: Guard) -> Addresses:
        """They hold for as long as the guard is open."""
        check_count(guard.tensors, self._buffers)
        seen, self._seen = self._seen, bytes(len(self._seen))
        for index in (indices := moved(seen, guard.fingerprints)):
            self._export(index, guard.tensors[index])
        # The guard does not keep memory that another thread has given a tensor since.
        if indices:
            check_unmoved(guard, self._buffers)
        self._seen = guard.fingerprints
        return self._addresses

    def _export(self, index: int, tensor: torch.Tensor) -> None:
        buffer = self._buffers[index]
        check_tensors([tensor], [buffer])
        if tensor.numel() > 0 and tensor.is_cuda and tensor.device.index != self._gpu:
            connected = "without a GPU" if self._gpu is None else f"on cuda:{self._gpu}"
            raise InputError(
                f"{buffer.name} is on {tensor.device}, but it was connected {connected}. A rank has at most one GPU, "
                f'which Options(device="{tensor.device}") names'
            )
        # Older releases of DLPack have no 8-bit floats.
        plain = tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor
        if tensor.numel() > 0:
            self._addresses.set(self._places[index], to_dlpack(plain))


def differences(before: bytes, after: bytes) -> Iterator[int]:
    """Yields the places at which two lists of packed numbers differ."""
    if before != after:
        pairs = zip(memoryview(before).cast("Q"), memoryview(after).cast("Q"), strict=True)
        yield from (index for index, (old, new) in enumerate(pairs) if old != new)


def moved(before: bytes, after: bytes) -> list[int]:
    """Returns the places whose fingerprints differ, or are zero, which stands for unknown."""
    if before == after and bytes(8) not in after:
        return []
    unknown = (index for index, number in enumerate(memoryview(after).cast("Q")) if not number)
    return sorted({*differences(before, after), *unknown})


def check_unmoved(guard: Guard, buffers: Sequence[Buffer]) -> None:
    if change := guard.first_change():
        raise InputError(f"{buffers[change[0]].name} {change[1]} during the update; leave it alone until that ends")


def check_count(tensors: Sequence[torch.Tensor], buffers: Sequence[Buffer]) -> None:
    if len(tensors) != len(buffers):
        raise InputError(f"it gave {len(tensors)} tensors for {len(buffers)} buffers")


def check_tensors(tensors: Sequence[torch.Tensor], buffers: Sequence[Buffer]) -> None:
    check_count(tensors, buffers)
    for tensor, buffer in zip(tensors, buffers, strict=True):
        if flaw := flaw_of(tensor, buffer):
            raise InputError(f"{buffer.name} {flaw}")


def flaw_of(tensor: object, buffer: Buffer) -> str | None:
    if not isinstance(tensor, torch.Tensor):
        return f"is a {type(tensor).__name__}, not a torch.Tensor"
    if flaw := why_not_plain(tensor):
        return flaw
    if tensor.dtype != buffer.dtype or tensor.shape != tuple(buffer.shape):
        return (
            f"is {tensor.dtype} {list(tensor.shape)}, but was described as {buffer.dtype} {list(buffer.shape)} when "
            "connecting"
        )
    if tensor.numel() == 0:
        return None
    if not (tensor.is_cpu or tensor.is_cuda):
        return f"is on the device {tensor.device}, and reshard moves only host memory and CUDA's"
    if not tensor.is_contiguous():
        return f"has the strides {list(tensor.stride())}, but was described as contiguous when connecting"
    return why_freed(tensor, tensor.numel())
