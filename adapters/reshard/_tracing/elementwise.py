"""A recorder that keeps each element's place through arithmetic on that element alone, such as `weight + 1`."""

from functools import cache
from typing import Any

import torch

from reshard._tracing.operators import Operator, tensors_in, written_by
from reshard._tracing.recorder import Recorder, UntraceableError, aten


class ElementwiseRecorder(Recorder):
    """It lists such operators in the blocks' `operations`. It refuses collectives, for which no other rank waits."""

    def __torch_dispatch__(self, func: Operator, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not _is_elementwise(func):
            return super().__torch_dispatch__(func, types, args, kwargs)
        kwargs = kwargs or {}
        tensor, *others = tensors_in([args, list(kwargs.values())])
        if others or tensor is not args[0] or not self.contents(tensor):
            return super().__torch_dispatch__(func, types, args, kwargs)
        result = self._new(tensor.shape, func(*args, **kwargs).dtype)
        self._assign(result, tensor)
        contents, operation = self.contents(result), (func, *args[1:], *kwargs.items())
        assert contents
        contents.blocks = [block._replace(operations=(*block.operations, operation)) for block in contents.blocks]
        if not written_by(func, args, kwargs):
            return result
        self._assign(tensor, result)
        return tensor


def addend_of(operations: tuple[tuple[Any, ...], ...]) -> float | None:
    """Returns the constant, if all that they do is to add a whole number that any floating type holds."""
    match operations:
        case ():
            return 0.0
        case ((func, int() | float() as number),) if number in range(-16, 17) and number:
            sign = {"add": 1, "sub": -1}.get(func.overloadpacket.__name__.removesuffix("_"))
            return sign and float(sign * number)
    return None


@cache
def _is_elementwise(func: Operator) -> bool:
    if "c10d" in func.namespace:
        raise UntraceableError(f"it runs a collective ({func.overloadpacket.__name__})")
    return torch.Tag.pointwise in func.tags and len(func._schema.returns) == 1 and func is not aten.clone.default
