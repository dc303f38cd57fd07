"""Level 2: the emitter assembles whole tensors in the buffer that the engine reads."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

import torch

from reshard._endpoints import Group, Sink
from reshard._layout import Buffer, Offer
from reshard._options import Options
from reshard._transfer.receiver import Receiver
from reshard._transfer.whole_tensors import whole_tensors
from reshard.sglang._bucket import private_bytes
from reshard.sglang._checkpoint import Checkpoint
from reshard.sglang._groups import check_only, pair_of
from reshard.sglang._replica import Replica


class FlatSink(Sink):
    """Stands for all of a replica's ranks. Tensors keep the trainer's types, since only the engine knows which of
    them it holds wider than the rest."""

    def __init__(self, replica: Replica, checkpoint: Checkpoint | None) -> None:
        self._replica = replica
        self._checkpoint = checkpoint
        self._private_bytes = 0

    def receiver(self, address: str, replica: int, options: Options) -> Receiver:
        """Its groups are assembled where the engine will read them, whichever GPU the trainer has."""
        return Receiver(self, address, replica=replica, options=replace(options, device=None))

    def describe(self, offer: Offer) -> Sequence[Buffer]:
        if offer.only is not None:
            check_only(offer.only, offer.tensors.keys() | offer.aliases.keys())
        buffers = {buffer.name: buffer for buffer in whole_tensors(offer, together=())}
        if (checkpoint := self._checkpoint) is not None:
            buffers |= {alias: buffers[name] for alias, name in offer.aliases.items() if alias in checkpoint}
            wanted = {name: buffer for name, buffer in buffers.items() if not offer.only or buffer.name in offer.only}
            checkpoint.check((name, offer.tensors[buffer.name]) for name, buffer in wanted.items())
            if offer.only is None:
                checkpoint.check_complete(buffers)
        self._private_bytes = private_bytes(offer.tensors.items())
        runs: dict[Hashable, list[Buffer]] = {}
        for name, buffer in buffers.items():
            run = runs.setdefault(pair_of(name) or name, [])
            run.append(replace(buffer, name=name, with_previous=bool(run)))
        return [buffer for run in runs.values() for buffer in run]

    def take(self, group: Group) -> None:
        self._replica.load(group)

    def memory_for_groups(self, size: int) -> torch.Tensor | None:
        return self._replica.bucket.lend(size, min(self._private_bytes, size))

    def gpu_index(self) -> int | None:
        return self._replica.bucket.gpu

    def config_json(self) -> str | None:
        return self._replica.config() if self._checkpoint is None else self._checkpoint.config
