"""What an audit must know beyond the digests: the weights that the engine repacks, and the tensors that it computes."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence

import torch

from reshard import SystemError
from reshard._engines.tracer.weights import Layer, Weight, names_of, tensors_of
from reshard._engines.weight_state import sample_of
from reshard._tracing.operators import DataFlow

_ROW_BYTES = 8192


class RepackTracker:
    """Knows which weights the engine leaves as they were delivered, so that an audit can read them.

    It post-processes nearly all of them, and changes few. The first update in which a weight has values shows which.
    """

    def __init__(self) -> None:
        self._unchanged: dict[Weight, bool] = {}
        self._samples: dict[Weight, torch.Tensor] = {}

    def is_unchanged(self, weight: Weight) -> bool:
        return self._unchanged.get(weight, True)

    def note_delivery(self, weights: Iterable[Weight]) -> None:
        unknown = (weight for weight in weights if weight not in self._unchanged)
        self._samples = {weight: sample_of(memory) for weight in unknown if (memory := weight.memory) is not None}

    def note_end(self) -> None:
        for weight, before in self._samples.items():
            is_same = (memory := weight.memory) is not None and torch.equal(sample_of(memory), before)
            if not is_same or before.any():  # Zeros stay the same however they are shuffled.
                self._unchanged[weight] = is_same
        self._samples = {}


class DerivedTensors:
    """The weights that go through the loader, and whatever it and `ModelAdapter.finish` make from any weight.

    The first update shows which those are. Each update then ends by taking their checksums.
    """

    def __init__(self, model: torch.nn.Module, layers: Sequence[Layer], loaded: Sequence[Weight] | None) -> None:
        """Without `loaded` it does nothing, as at level 2, which has no audits."""
        self._names = names_of(model)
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
        """Looks for them in `modules`, or in all. It must run before rebound tensors go back to their addresses."""
        if self._flow:
            for module, attribute, tensor in tensors_of(modules or self._names):
                if self._flow.is_output(tensor) and (module, attribute) not in self._holders:
                    self._places[module, attribute] = None

    def note_update(self) -> None:
        self._flow = None
        tensors = {place: getattr(*place, None) for place in self._places}
        self._checksums = {place: _checksum(one) for place, one in tensors.items() if isinstance(one, torch.Tensor)}

    def audit(self) -> dict[str, int]:
        """Returns the size of each in bytes. Raises SystemError if one has changed."""
        sizes = {}
        for (module, attribute), before in self._checksums.items():
            name, tensor = f"{self._names[module]}.{attribute}".lstrip("."), getattr(module, attribute, None)
            if not (isinstance(tensor, torch.Tensor) and torch.equal(_checksum(tensor), before)):
                raise SystemError(f"{name} is not what the engine made in the last update")
            sizes[name] = tensor.nbytes
        return sizes


def _checksum(tensor: torch.Tensor) -> torch.Tensor:
    """Sums its rows and columns, as a matrix of 64-bit words, and adds what is left over. It waits for no GPU."""
    data = tensor.data.contiguous().view(-1).view(torch.uint8)
    data = data.clone() if data.storage_offset() % 8 else data
    size = len(data) - len(data) % _ROW_BYTES
    if not size:
        return data.clone()
    words = data[:size].view(torch.int64).view(-1, _ROW_BYTES // 8)
    return torch.cat([words.sum(0).view(torch.uint8), words.sum(1).view(torch.uint8), data[size:]])
