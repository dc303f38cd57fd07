from collections.abc import Iterable

import torch

from reshard._engines.tracer.weights import Weight
from reshard._engines.weight_state import sample_of


class RepackTracker:
    """Which weights the engine leaves as they were delivered, so that an audit can read them.

    It post-processes nearly all of them, and changes few. The first update in which a weight has values shows which.
    """

    def __init__(self) -> None:
        self._kept: dict[Weight, bool] = {}
        self._samples: dict[Weight, torch.Tensor] = {}

    def is_kept(self, weight: Weight) -> bool:
        return self._kept.get(weight, True)

    def note_delivery(self, weights: Iterable[Weight]) -> None:
        unknown = (weight for weight in weights if weight not in self._kept)
        self._samples = {weight: sample_of(memory) for weight in unknown if (memory := weight.memory) is not None}

    def note_end(self) -> None:
        for weight, before in self._samples.items():
            is_same = (memory := weight.memory) is not None and torch.equal(sample_of(memory), before)
            if not is_same or before.any():  # Zeros stay the same however they are shuffled.
                self._kept[weight] = is_same
        self._samples = {}
