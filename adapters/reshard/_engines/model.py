import json
from collections.abc import Iterable, Mapping

import torch


class ModelAdapter:
    """One rank's model in an inference engine. A subclass overrides what differs for its engine."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.model = model

    def load_weights(self, weights: Iterable[tuple[str, torch.Tensor]]) -> None:
        """The engine's own loader. It must look parameters up afresh, as other objects stand in for them."""
        self.model.load_weights(weights)  # type: ignore[operator, unused-ignore]

    def as_loaded(self, module: torch.nn.Module) -> Mapping[str, torch.Tensor]:
        """The module's own parameters as its loader knew them, before `repack`: class, attributes, shape and type.

        They need values only if no checkpoint has to supply them. Raises InputError if there is no telling.
        """
        return dict(module.named_parameters(recurse=False, remove_duplicate=False))

    def repacks(self, module: torch.nn.Module) -> bool:
        """Whether the engine post-processes the module's parameters after loading them."""
        return False

    def repack(self, module: torch.nn.Module) -> None:
        """That post-processing. It may rebind tensors: the results are then copied to the old addresses."""

    def finish(self) -> None:
        """Rebuilds derived state, once in an update and after all else. It too may rebind tensors."""

    def is_optional(self, name: str) -> bool:
        """Whether a checkpoint may leave this parameter as it is."""
        return False

    def is_padded(self, parameter: torch.Tensor) -> bool:
        """Whether all that the loader leaves unwritten in this parameter of `as_loaded` should be zero."""
        return False

    def is_known_release(self) -> bool:
        """Whether this adapter was written for the engine's release. If not, the first update is checked."""
        return True

    def is_loaded(self) -> bool:
        """Whether the engine started with real weights."""
        return True

    def wants_power_of_two_scales(self) -> bool:
        """Whether scales of block FP8 should be powers of two, as when its kernels would round any others anew."""
        quantisation = json.loads((self.config() or "{}").removeprefix("\ufeff")).get("quantization_config")
        return isinstance(quantisation, dict) and quantisation.get("scale_fmt") == "ue8m0"

    def device(self) -> torch.device:
        """Where a layer is put together before `repack`."""
        return next(self.model.parameters()).device

    def config(self) -> str | None:
        """The text of the model's config.json."""
        return None
