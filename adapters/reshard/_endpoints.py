"""The two ends of an update. These mirror <reshard/source.h> and <reshard/sink.h>."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Literal, overload

import torch

from reshard._errors import InputError
from reshard._layout import Buffer, Offer

Aftermath = Literal["untouched", "incomplete"]


@dataclass(frozen=True, eq=False)
class Group(Sequence[tuple[str, torch.Tensor]]):
    """Pairs of a name and a complete buffer, as `load_weights` takes them.

    The tensors are views of the bytes `flat`, each from a multiple of 64. That memory is used again for a later group.
    """

    flat: torch.Tensor
    tensors: Sequence[tuple[str, torch.Tensor]]
    offsets: Sequence[int]  # In bytes.

    def __len__(self) -> int:
        return len(self.tensors)

    @overload
    def __getitem__(self, index: int) -> tuple[str, torch.Tensor]: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[tuple[str, torch.Tensor]]: ...
    def __getitem__(self, index: int | slice) -> tuple[str, torch.Tensor] | Sequence[tuple[str, torch.Tensor]]:
        return self.tensors[index]


class Source(ABC):
    """One rank of a trainer."""

    @abstractmethod
    def describe(self) -> Sequence[Buffer]:
        """This rank's buffers. It is called when connecting, which may be after the first `acquire`."""

    def aliases(self) -> Mapping[str, str]:
        """Second names for tied tensors, each with the name that the pieces use. It is called after `describe`."""
        return {}

    @abstractmethod
    def acquire(self, version: int) -> Sequence[torch.Tensor]:
        """Waits until the weights have settled, and returns a contiguous tensor for each buffer, of its type and shape.

        It is called on the thread that called `send`. The tensors may be elsewhere in each update. Work that
        writes them may still be queued on the current CUDA stream, but on no other. The update fails if they are
        seen to change before `release`.
        """

    def computed(self, acquired: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        """Returns new tensors for any buffers beyond those `acquired`. Each update calls it after `describe`."""
        return ()

    def release(self) -> None:  # noqa: B027
        """The weights may change again. Follows every `acquire` that returned."""

    def frozen(self) -> Set[str]:
        """Returns the tensors that are not expected to change. It is called after `describe`."""
        return frozenset()

    def without_hub_form(self) -> Set[str]:
        """Returns the tensors that no checkpoint has in this form, so that no loader may get them. Likewise."""
        return frozenset()

    def kept_in_fp32(self, dtype: torch.dtype) -> Set[str]:
        """Returns the matrices that must stay in fp32 where the others are cast to `dtype`. Likewise."""
        return frozenset()

    def gpu_index(self) -> int | None:
        """Returns the GPU that it trains on, even while it is offloaded. It never raises."""
        return None

    def parameter_views(self) -> tuple[Sequence[str], list[torch.Tensor]]:
        """Returns the names and objects through which the acquired memory is written, if it did not give those."""
        return (), []

    def state_indices(self) -> Sequence[int]:
        """Returns which of the acquired tensors are no parameters, so that a forward pass may write them."""
        return ()

    def check_unchanged(self) -> None:  # noqa: B027
        """Raises if anything but the tensors has changed since `acquire`. Any thread may call it."""

    def set_engine_config(self, config: str | None) -> None:  # noqa: B027
        """Takes the text of the engine's config.json, if it has one, before `describe`."""


class Sink(ABC):
    """One rank of an engine. An update calls `begin`, `take` for each group, and then `commit` or `abort`."""

    @abstractmethod
    def describe(self, offer: Offer) -> Sequence[Buffer]:
        """This rank's buffers. It is called when connecting."""

    def begin(self, version: int) -> Sequence[torch.Tensor]:
        """Returns a contiguous tensor to write into, for each buffer whose delivery is "shards"."""
        return ()

    def take(self, group: Group) -> None:
        """Uses buffers whose delivery is "tensors". They come in the order of `describe`.

        They are on the GPU if the Receiver has one, and it is then enough to queue the reads on the current stream.
        """
        raise InputError(f'{type(self).__name__} asks for the delivery "tensors", but does not override take()')

    def commit(self, version: int) -> None:  # noqa: B027
        """Every byte has landed on every rank. This is the place to rebuild derived state."""

    def abort(self, aftermath: Aftermath) -> None:  # noqa: B027
        """The update failed on some rank. If it is "incomplete", the weights must not be served."""

    def has_weights(self) -> bool:
        """False if the engine has dropped its weights to sleep, or started with dummy ones, until the next `commit`.

        It then gets every byte, and an update of only some tensors is refused. It is asked just before `begin`.
        """
        return True

    def weights(self) -> Sequence[torch.Tensor | None]:
        """Each buffer's tensor as it is now, or None if the engine does not keep it as it was given.

        It is for audits, and for a staged delta, which calls it within `receive` and counts on `begin` to keep them.
        """
        raise InputError(f"{type(self).__name__} does not override weights(), so it cannot be audited")

    def checks_layout(self) -> bool:
        """Whether its first update compares its layout with what the engine's loader does."""
        return False

    def audit_derived(self) -> Mapping[str, int]:
        """Reads again, for an audit, what no digest covers, and returns the bytes by name. Raises SystemError."""
        return {}

    def needs_power_of_two_scales(self) -> bool:
        """Whether it sets the option `power_of_two_scales` by itself."""
        return False

    def gpu_index(self) -> int | None:
        """Returns the GPU that it serves on."""
        return None

    def config_json(self) -> str | None:
        """Returns the model's config.json, from which a Megatron trainer learns the tensors' names."""
        return None

    def fallback_reasons(self) -> Mapping[str, str]:
        """Returns what the reports of both sides list as `fallbacks`. It is called after `describe`."""
        return {}

    def left_unchanged(self) -> Set[str]:
        """Returns the parts of the engine's model that it has not described, as the offer has nothing for them.

        With any, an update is refused unless it `has_weights`. It is called after `describe`.
        """
        return frozenset()

    def loader_reads(self) -> Mapping[str, bool]:
        """Returns the described tensors that its loader reads, each with whether that may include the last element."""
        return {}

    def memory_for_groups(self, size: int) -> torch.Tensor | None:
        """Returns `size` bytes from a multiple of 64, if every group is to be assembled there."""
        return None
