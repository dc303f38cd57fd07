from itertools import islice
from weakref import WeakKeyDictionary

import torch

from reshard._utils.cuda import is_asleep

_SAMPLED_PARAMETERS = 8
_SAMPLED_ELEMENTS = 127

_states: "WeakKeyDictionary[torch.nn.Module, WeightState]" = WeakKeyDictionary()


def sample_of(tensor: torch.Tensor) -> torch.Tensor:
    """The bytes of a few elements from all over a contiguous tensor."""
    flat = tensor.data.view(-1)
    return flat[:: len(flat) // _SAMPLED_ELEMENTS | 1].clone(memory_format=torch.contiguous_format).view(torch.uint8)


def sleeps(model: torch.nn.Module) -> bool:
    """An engine unmaps all its weights at once."""
    return any(map(is_asleep, islice(model.parameters(), _SAMPLED_PARAMETERS)))


class WeightState:
    """Whether a model has weights, which outlasts any connection.

    Engines drop them in sleep, and tell nobody. That spoils them all, so a small sample shows it.
    """

    def __init__(self, sample: torch.Tensor | None) -> None:
        self._sample = sample
        self.is_torn = False  # An update has written part of them.

    @staticmethod
    def of(model: torch.nn.Module, is_loaded: bool) -> "WeightState":
        """`is_loaded` counts only the first time."""
        if model not in _states:
            _states[model] = WeightState(_sample(model) if is_loaded and not sleeps(model) else None)
        return _states[model]

    def has_weights(self, model: torch.nn.Module) -> bool:
        if self.is_torn or self._sample is None or sleeps(model):
            return False
        return torch.equal(self._sample, _sample(model))

    def note_loss(self) -> None:
        """For a caller that knows. Memory that is mapped anew may happen to have some of its old bytes."""
        self._sample = None

    def note_update(self, model: torch.nn.Module) -> None:
        self._sample, self.is_torn = _sample(model), False


def _sample(model: torch.nn.Module) -> torch.Tensor:
    parameters = (one for one in model.parameters() if one.numel() and one.is_contiguous() and not one.is_meta)
    samples = [sample_of(one).cpu() for one in islice(parameters, _SAMPLED_PARAMETERS)]
    return torch.cat(samples) if samples else torch.empty(0)
