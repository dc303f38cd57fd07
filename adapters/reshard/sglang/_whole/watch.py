"""Tells whether the tensors of level 1 change while they are sent."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial

import torch

from reshard import Buffer, InputError
from reshard._trainers.torch.slot import local_part
from reshard._transfer.memory.exporter import TensorExporter
from reshard._transfer.memory.guard import Guard
from reshard._transfer.memory.writes import WriteWatch, watch_optimizers
from reshard.sglang._whole.groups import Named


@contextmanager
def watching(named_tensors: Iterable[Named]) -> Iterator[Callable[[], None]]:
    """Gives a function that raises if they have changed. An iterator can be read only once, and is not watched."""
    listed = named_tensors if isinstance(named_tensors, Collection) else ()
    held = {name: tensor for name, tensor in listed if isinstance(tensor, torch.Tensor)}
    watch_optimizers()
    guard = Guard(map(local_part, held.values()), counts_writes=True)
    buffers = [Buffer(name, one.dtype, tuple(one.shape), ()) for name, one in zip(held, guard.tensors, strict=True)]
    with closing(WriteWatch(guard, list(held), list(held.values()))) as watch:
        with suppress(InputError):  # Only contiguous tensors on the host can be sampled.
            watch.sample(TensorExporter(buffers, range(len(buffers))).lend(guard))
        yield partial(watch.check, buffers)
