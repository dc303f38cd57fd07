"""The sink of level 2, for which the Sender assembles whole tensors in the buffer that the engine reads."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from reshard._endpoints import Group, Sink
from reshard._layout import Buffer, Offer
from reshard._options import Options
from reshard._transfer.receiver import Receiver
from reshard._transfer.whole_tensors import whole_tensors
from reshard.sglang._whole.checkpoint import Checkpoint
from reshard.sglang._whole.groups import check_only
from reshard.sglang._whole.payloads import Bucket, private_bytes


class FlatSink(Sink):
    """Stands for all of a replica's ranks. Tensors keep the trainer's types, since only the engine knows which of
    them it holds wider than the rest."""

    def __init__(
        self, bucket: Bucket, load: Callable[[Group], None], checkpoint: Checkpoint | None, config: str | None
    ) -> None:
        """`load` hands a group to the engine through `bucket`. `config` is the text of its config.json."""
        self._bucket, self._load, self._checkpoint = bucket, load, checkpoint
        self._config = config if checkpoint is None else checkpoint.config
        self._private_bytes = 0

    def receiver(self, address: str, replica: int, options: Options) -> Receiver:
        """Its groups are assembled where the engine will read them, whichever GPU the trainer has."""
        return Receiver(self, address, replica=replica, options=replace(options, device=None))

    def describe(self, offer: Offer) -> Sequence[Buffer]:
        if offer.only is not None:
            check_only(offer.only, offer.tensors.keys() | offer.aliases.keys())
        names = {name: name for name in offer.tensors}
        if (checkpoint := self._checkpoint) is not None:
            names |= {alias: name for alias, name in offer.aliases.items() if alias in checkpoint}
        buffers = whole_tensors(offer, names=names)
        if checkpoint is not None:
            checkpoint.check((one, offer.tensors[name]) for one, name in names.items() if name in (offer.only or names))
            if offer.only is None:
                checkpoint.check_complete(names)
        self._private_bytes = private_bytes(offer.tensors.items())
        return buffers

    def take(self, group: Group) -> None:
        self._load(group)

    def memory_for_groups(self, size: int) -> torch.Tensor | None:
        return self._bucket.lend(size, min(self._private_bytes, size))

    def gpu_index(self) -> int | None:
        return self._bucket.gpu

    def config_json(self) -> str | None:
        return self._config
