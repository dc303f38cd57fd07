"""Lets an audit cover the tensors that an engine computes in an update, and that no digest can foresee."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence

import torch

from reshard._engines.tracer.operators import DataFlow
from reshard._engines.tracer.weights import Layer, Weight, tensors_of
from reshard._errors import SystemError

_ROW_BYTES = 8192


class Derived:
    """The weights that go through the loader, and whatever it and `Engine.finish` make from any weight.

    The first update shows which those are. Each update then ends by taking their checksums.
    """

    def __init__(self, model: torch.nn.Module, layers: Sequence[Layer], loaded: Sequence[Weight] | None) -> None:
        """Without `loaded` it does nothing, as at level 2, which has no audits."""
        self._names = {module: name for name, module in model.named_modules()}
        weights = [weight for layer in layers for weight in layer.weights]
        self._holders = {holder for weight in weights for holder in weight.holders}
        self._places = dict.fromkeys(weight.holders[0] for weight in loaded or ())
        self._checksums: dict[tuple[torch.nn.Module, str], torch.Tensor] = {}
        self._flow = None if loaded is None else DataFlow()
        if self._flow:
            self._flow.add_inputs(weight.live for weight in weights if weight.live is not None)

    @contextlib.contextmanager
    def watching(self, given: Iterable[torch.Tensor] = ()) -> Iterator[None]:
        if self._flow:
            self._flow.add_inputs(given)
        with self._flow or contextlib.nullcontext():
            yield

    def find(self, modules: Iterable[torch.nn.Module] | None = None) -> None:
        """Comes before what was rebound in these modules, or in any, is moved back to its address."""
        if self._flow:
            for module, attribute, tensor in tensors_of(modules or self._names):
                if self._flow.is_output(tensor) and (module, attribute) not in self._holders:
                    self._places[module, attribute] = None

    def note_update(self) -> None:
        self._flow = None
        tensors = {place: getattr(*place, None) for place in self._places}
        self._checksums = {place: _checksum(one) for place, one in tensors.items() if isinstance(one, torch.Tensor)}

    def audit(self) -> dict[str, int]:
        """Returns the bytes of each."""
        sizes = {}
        for (module, attribute), before in self._checksums.items():
            name, tensor = f"{self._names[module]}.{attribute}".lstrip("."), getattr(module, attribute, None)
            if not (isinstance(tensor, torch.Tensor) and torch.equal(_checksum(tensor), before)):
                raise SystemError(f"{name} is not what the engine made in the last update")
            sizes[name] = tensor.nbytes
        return sizes


def _checksum(tensor: torch.Tensor) -> torch.Tensor:
    """The sums of its rows and columns, as a matrix of 64-bit words, and what is left over. It waits for no GPU."""
    data = tensor.data.contiguous().view(-1).view(torch.uint8)
    data = data.clone() if data.storage_offset() % 8 else data
    size = len(data) - len(data) % _ROW_BYTES
    if not size:
        return data.clone()
    words = data[:size].view(torch.int64).view(-1, _ROW_BYTES // 8)
    return torch.cat([words.sum(0).view(torch.uint8), words.sum(1).view(torch.uint8), data[size:]])
