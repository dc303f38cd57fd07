import contextlib
import json
from collections.abc import Iterable, Mapping

import torch

from reshard import Sink
from reshard._engines.weight_state import WeightState


class ModelAdapter:
    """All that an engine must supply: one rank's model, and what differs from a plain module with `load_weights`."""

    keep_device_memory: bool | None = None  # Its default for the option of that name.
    loads_on_threads = False  # Its loader writes from other threads, which would be outside inference mode.

    def __init__(self, model: torch.nn.Module) -> None:
        self.model = model

    # How the engine loads its model.

    def load_weights(self, weights: Iterable[tuple[str, torch.Tensor]]) -> None:
        """Calls the engine's own loader. That must look parameters up afresh, as other objects stand in for them."""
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
        """Runs that post-processing. It may rebind tensors: the results are then copied to the old addresses."""

    def finish(self) -> None:
        """Rebuilds derived state, once in an update and after all else. It too may rebind tensors."""

    def is_optional(self, name: str) -> bool:
        """Whether a checkpoint may leave this parameter as it is."""
        return False

    def is_padded(self, parameter: torch.Tensor) -> bool:
        """Whether all that the loader leaves unwritten in this parameter of `as_loaded` should be zero."""
        return False

    def needs_power_of_two_scales(self) -> bool:
        """Whether scales of block FP8 should be powers of two, as when its kernels would round any others anew."""
        quantisation = json.loads((self.config_json() or "{}").removeprefix("\ufeff")).get("quantization_config")
        return isinstance(quantisation, dict) and quantisation.get("scale_fmt") == "ue8m0"

    def device(self) -> torch.device:
        """Where a layer is put together before `repack`."""
        return next(self.model.parameters()).device

    def config_json(self) -> str | None:
        """The text of the model's config.json."""
        return None

    # What it cannot do.

    def unsupported_reason(self) -> str | None:
        """Why the engine can take no update at all."""
        return None

    def no_shards_reason(self) -> str | None:
        """Why every tensor must go whole through the loader."""
        return None

    def own_sink(self) -> Sink | None:
        """A sink in the place of the TracedSink, if the loader cannot be traced at all."""
        return None

    def is_known_release(self) -> bool:
        """Whether this adapter was written for the engine's release. If not, the first update is checked."""
        return True

    def warnings(self) -> list[str]:
        """What the user should know, although updates work."""
        return []

    # The rank around the model.

    def rank_and_size(self, size: int | None) -> tuple[int, int]:
        """Its place in the replica. `size` is the number of ranks, if the trainer has told that."""
        return torch.distributed.get_rank(), torch.distributed.get_world_size()

    def is_loaded(self) -> bool:
        """Whether it has real weights, if no update has come yet."""
        return True

    def state_in_sleep(self) -> WeightState | None:
        """What the weights will be once they are woken. None unless it knows that they sleep."""
        return None

    def lends_memory(self) -> bool:
        """Whether an update can borrow the memory of its KV cache, once that is cleared."""
        return False

    def is_marked_incomplete(self) -> bool:
        """Whether the engine's own record, if it has one, says that an update has left the weights incomplete."""
        return False

    def mark_incomplete(self, is_incomplete: bool) -> None:
        """Sets that record."""

    def check_writable(self) -> None:
        """Raises InputError to refuse an update before its first write."""

    def writing(self) -> contextlib.AbstractContextManager[None]:
        """What the engine does around its own updates."""
        return contextlib.nullcontext()

    def after_step(self) -> None:
        """Follows every request, whether or not it has failed."""
