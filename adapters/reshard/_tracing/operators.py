"""What a PyTorch operator reads and writes, and where values flow through a run of them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

Operator = Any  # A torch._ops.OpOverload.


def tensors_in(values: Iterable[Any]) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


def written_by(func: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[torch.Tensor]:
    formals = func._schema.arguments
    given = {**dict(zip((formal.name for formal in formals), args, strict=False)), **kwargs}
    return list(tensors_in(given.get(one.name) for one in formals if one.alias_info and one.alias_info.is_write))


def on_meta(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [on_meta(item) for item in value]
    return value.to("meta") if isinstance(value, torch.Tensor) else value


def runs_in(index: torch.Tensor, most: int) -> list[range]:
    """Returns a vector of indices as ranges, or nothing if it is anything else or needs more than `most`."""
    if index.dim() != 1 or index.dtype not in (torch.int32, torch.int64) or not len(index) or index.min() < 0:
        return []
    values, steps = index.tolist(), index.diff().ne(1).nonzero().flatten().add(1).tolist()
    edges = [0, *steps, len(values)] if len(steps) < most else []
    return [range(values[begin], values[end - 1] + 1) for begin, end in pairwise(edges)]


class OperatorMode(TorchDispatchMode):
    """Sees the operators that run on this thread."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Nothing is compiled here, and the guard against it costs more than most operations do.
        return False


class DataFlow(OperatorMode):
    """Notes which real memory gets values that depend on some inputs. It keeps nothing alive."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call, unused-ignore]
        self._inputs: set[StorageWeakRef] = set()
        self._outputs: set[StorageWeakRef] = set()

    def add_inputs(self, tensors: Iterable[torch.Tensor]) -> None:
        self._inputs.update(map(_memory_of, tensors))

    def is_output(self, tensor: torch.Tensor) -> bool:
        memory = _memory_of(tensor)
        return memory in self._outputs and memory not in self._inputs

    def __torch_dispatch__(self, func: Operator, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        read = set(map(_memory_of, tensors_in([args, list(kwargs.values())])))
        if not (read.isdisjoint(self._inputs) and read.isdisjoint(self._outputs)):
            self._outputs |= set(map(_memory_of, tensors_in([result]))) - read
            self._outputs |= set(map(_memory_of, written_by(func, args, kwargs)))
        return result


def _memory_of(tensor: torch.Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())
