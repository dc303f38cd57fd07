"""Whether a rank's weights are whole.

any state --commit--> VALID --sleep drops the weights--> ABSENT
any state --an update fails after its first write, or an audit fails--> INCOMPLETE
"""

from enum import Enum
from itertools import islice
from weakref import WeakKeyDictionary

import torch

from reshard._utils.cuda import is_asleep

_SAMPLED_PARAMETERS = 8
_SAMPLED_ELEMENTS = 127

_trackers: "WeakKeyDictionary[torch.nn.Module, WeightTracker]" = WeakKeyDictionary()


class WeightState(str, Enum):
    VALID = "valid"  # The weights are those of the start, or of the last update.
    ABSENT = "absent"  # They are dummies, or sleep has dropped them.
    INCOMPLETE = "incomplete"  # They are partly written, and must not be served.


class WeightTracker:
    """The one record of a model's WeightState. It outlasts connections, and does not keep the model alive.

    Engines drop their weights in sleep, and tell nobody. That changes all of them, so a small sample shows it.
    """

    def __init__(self, sample: torch.Tensor | None) -> None:
        self._sample = sample
        self.is_incomplete = False
        self.writes = 0  # The number of updates that have changed the weights, whether or not they succeeded.

    @staticmethod
    def of(model: torch.nn.Module, is_loaded: bool) -> "WeightTracker":
        """Returns the model's tracker. `is_loaded` counts only the first time."""
        if model not in _trackers:
            _trackers[model] = WeightTracker(_sample(model) if is_loaded and not is_unmapped(model) else None)
        return _trackers[model]

    def state(self, model: torch.nn.Module) -> WeightState:
        if self.is_incomplete:
            return WeightState.INCOMPLETE
        is_same = self._sample is not None and not is_unmapped(model) and torch.equal(self._sample, _sample(model))
        return WeightState.VALID if is_same else WeightState.ABSENT

    def note_commit(self, model: torch.nn.Module) -> None:
        self._sample, self.is_incomplete = _sample(model), False
        self.writes += 1

    def note_partial_write(self) -> None:
        self.is_incomplete = True
        self.writes += 1

    def note_loss(self) -> None:
        """A caller may know better than the sample: memory that is mapped anew can have some of its old bytes."""
        self._sample = None


def is_unmapped(model: torch.nn.Module) -> bool:
    """Whether sleep has taken the weights' GPU memory. An engine unmaps them all at once."""
    return any(map(is_asleep, islice(model.parameters(), _SAMPLED_PARAMETERS)))


def sample_of(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the bytes of a few elements from all over a contiguous tensor."""
    flat = tensor.data.view(-1)
    return flat[:: len(flat) // _SAMPLED_ELEMENTS | 1].clone(memory_format=torch.contiguous_format).view(torch.uint8)


def _sample(model: torch.nn.Module) -> torch.Tensor:
    parameters = (one for one in model.parameters() if one.numel() and one.is_contiguous() and not one.is_meta)
    samples = [sample_of(one).cpu() for one in islice(parameters, _SAMPLED_PARAMETERS)]
    return torch.cat(samples) if samples else torch.empty(0)
