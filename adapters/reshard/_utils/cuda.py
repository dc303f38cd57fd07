"""All that the package asks of torch.cuda. A GPU is known by its ordinal, and None stands for the host."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import TypeVar

import torch

from reshard._core import is_mapped, new_stream
from reshard._errors import Error, InputError

Result = TypeVar("Result")


def gpu_at(device: torch.device) -> int | None:
    """A bare "cuda" is the calling thread's current GPU."""
    if device.type != "cuda":
        return None
    if not torch.cuda.is_available():
        raise InputError(f"the device is {device}, but PyTorch finds no GPU")
    if (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"the device is {device}, but PyTorch finds only {torch.cuda.device_count()} GPUs")
    return torch.cuda.current_device() if device.index is None else device.index


def gpu_among(tensors: Iterable[object]) -> int | None:
    return next((one.device.index for one in tensors if isinstance(one, torch.Tensor) and one.is_cuda), None)


class GpuChoice:
    """The option `device`, as the thread that made a Sender or a Receiver meant it."""

    def __init__(self, device: torch.device | str | int | None) -> None:
        self._is_named = device is not None
        self._named = None if device is None else gpu_at(torch.device(device))

    def or_else(self, find: Callable[[], int | None]) -> int | None:
        return self._named if self._is_named else find()


def stream_handle(gpu: int | None) -> int:
    """The thread's current stream, for C++."""
    return 0 if gpu is None else int(torch.cuda.current_stream(gpu).cuda_stream)


def finish(gpu: int | None) -> None:
    """Waits for the work on the thread's current stream."""
    if gpu is not None:
        torch.cuda.current_stream(gpu).synchronize()


def join_streams(holders: Iterable[object]) -> None:
    """Has the thread's current stream wait for those that are attributes of `holders`."""
    if not torch.cuda.is_initialized():
        return
    values = (value for holder in holders for value in vars(holder).values())
    for stream in {value for value in values if isinstance(value, torch.cuda.Stream)}:
        torch.cuda.current_stream(stream.device).wait_stream(stream)


def why_unusable(gpu: int) -> str | None:
    """Says why our kernels cannot run there, as when reshard was built without CUDA, or the GPU is not NVIDIA's."""
    try:
        new_stream(gpu)
    except Error as error:
        return str(error)
    return None


@cache
def _own_stream(gpu: int) -> "torch.cuda.Stream | None":
    """torch.cuda.Stream() draws from a small pool, and so would at times give the stream of the trainer's NCCL."""
    try:
        return torch.cuda.ExternalStream(new_stream(gpu), gpu)
    except Error:  # Connecting will say why, on every rank.
        return None


@contextmanager
def forked_stream(gpu: int | None) -> Iterator[None]:
    """Makes another stream current, which comes after the work that is queued so far, and after none that follows."""
    if gpu is None or (fork := _own_stream(gpu)) is None:
        yield
        return
    fork.wait_stream(torch.cuda.current_stream(gpu))
    with torch.cuda.device(gpu), torch.cuda.stream(fork):
        yield


def for_new_thread(action: Callable[[], Result]) -> Callable[[], Result]:
    """`action`, with this thread's current GPU and streams. A new thread would have GPU 0, and default streams."""
    if not torch.cuda.is_initialized():
        return action
    gpu = torch.cuda.current_device()
    # Setting a stream makes a context on its GPU, which takes memory. Only a default stream can be without one.
    streams = [one for one in map(torch.cuda.current_stream, range(torch.cuda.device_count())) if one.cuda_stream]

    def run() -> Result:
        for stream in streams:
            torch.cuda.set_stream(stream)
        with torch.cuda.device(gpu):
            return action()

    return run


def is_asleep(tensor: torch.Tensor) -> bool:
    """Whether an engine has unmapped its memory. To touch it then would end CUDA for the process."""
    if tensor.is_cuda and tensor.numel():
        with suppress(Error):  # A staged engine needs none of our kernels, and so runs where they do not.
            return not is_mapped(tensor.device.index, tensor.data_ptr())
    return False
