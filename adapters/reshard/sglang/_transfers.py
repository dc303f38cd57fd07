"""Levels 1 and 2, which give whole tensors to SGLang's own loader. Level 3 is the SenderTransfer of any engine."""

import hashlib
from collections.abc import Callable, Collection, Iterable, Sequence, Set
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from reshard import Buffer, Group, InputError, Offer, Options, Receiver, Sink
from reshard._control import Coordinator, Replica, SenderTransfer, Transfer
from reshard._engines import WeightState
from reshard._errors import some_of
from reshard._transfer.whole_tensors import whole_tensors
from reshard._utils.log import log
from reshard.sglang._client import SglangClient
from reshard.sglang._whole.checkpoint import Checkpoint, read_config
from reshard.sglang._whole.groups import Named, check_only, check_pairs, groups
from reshard.sglang._whole.payloads import private_bytes
from reshard.sglang._whole.watch import watching


def client_of(replica: Replica) -> SglangClient:
    assert isinstance(replica.client, SglangClient)
    return replica.client


@dataclass
class Validator:
    """Refuses whole tensors that an engine would die of, or pass over in silence."""

    path: str | Path | None  # These two are an Updater's `checkpoint` and `validate`.
    validate: bool
    options: Options
    client_of: Callable[[Replica], SglangClient] = client_of
    checkpoints: dict[Replica, Checkpoint] = field(default_factory=dict)  # What its tensors are compared with.

    def check_engine(self, replica: Replica) -> None:
        """It is repeated for each update, as the engine may have been started anew with other arguments."""
        client = self.client_of(replica)
        client.check_takes_whole_tensors(self.path)
        if replica.weights is not WeightState.VALID:
            client.refuse_subset()
        if self.validate and replica not in self.checkpoints:
            self.checkpoints[replica] = Checkpoint(self.path or client.model_path)

    def load(self, replica: Replica, tensors: Sequence[Named]) -> None:
        if (checkpoint := self.checkpoints.get(replica)) is not None:
            checkpoint.check(tensors)
            tensors = [(checkpoint.name_of(name), tensor) for name, tensor in tensors]
        self.client_of(replica).load(tensors)

    def check_complete(self, replica: Replica, names: Collection[str]) -> set[str]:
        """Returns the parts of the engine's model that an update of `names` leaves unchanged."""
        if replica not in self.checkpoints or self.options.only is not None:
            return set()
        left = self.checkpoints[replica].check_complete(names)
        self.client_of(replica).leave_unchanged(left, self.path)
        if not replica.had_weights:
            self.client_of(replica).refuse_subset()
        return left


class FlatSink(Sink):
    """Level 2's, for which the Sender assembles whole tensors in the buffer that all of a replica's ranks read.

    Tensors keep the trainer's types, since only the engine knows which of them it holds wider than the rest.
    """

    def __init__(self, client: SglangClient, checkpoint: Checkpoint | None) -> None:
        self._client, self._checkpoint = client, checkpoint
        self._private_bytes = 0
        self._left: Set[str] = frozenset()

    def receiver(self, address: str, replica: int, options: Options) -> Receiver:
        """Its groups are assembled where the engine will read them, whichever GPU the trainer has."""
        return Receiver(self, address, replica=replica, options=replace(options, device=None))

    def describe(self, offer: Offer) -> Sequence[Buffer]:
        if offer.only is not None:
            check_only(offer.only, offer.tensors.keys() | offer.aliases.keys())
        if offer.excluded:
            check_pairs(offer.tensors, offer.excluded, "the trainer sends")
        names, checkpoint = {name: name for name in offer.tensors}, self._checkpoint
        self._left = offer.excluded.keys()  # Without a checkpoint, the engine may have any of them.
        if checkpoint is not None:
            names |= {alias: name for alias, name in offer.aliases.items() if checkpoint.name_of(alias) in checkpoint}
            checkpoint.check((one, offer.tensors[name]) for one, name in names.items() if name in (offer.only or names))
            self._left = checkpoint.check_complete(names, offer.excluded) if offer.only is None else set()
            names = {checkpoint.name_of(one): name for one, name in names.items()}
        if self._left:
            self._client.leave_unchanged(self._left, checkpoint.path if checkpoint else None)
        buffers = whole_tensors(offer, names=names)
        self._private_bytes = private_bytes(offer.tensors.items())
        return buffers

    def take(self, group: Group) -> None:
        self._client.load(group)

    def left_unchanged(self) -> Set[str]:
        return self._left

    def memory_for_groups(self, size: int) -> torch.Tensor | None:
        return self._client.bucket.lend(size, min(self._private_bytes, size))

    def gpu_index(self) -> int | None:
        return self._client.bucket.gpu

    def config_json(self) -> str | None:
        return self._checkpoint.config if self._checkpoint else read_config(self._client.model_path)


class WholeTensorTransfer(SenderTransfer):
    """Level 2. Each replica's receiver is on the rank that drives it, and the Sender writes that directly."""

    def __init__(
        self, coordinator: Coordinator, model: Any, validator: Validator, options: Options, **sending: Any
    ) -> None:
        super().__init__(coordinator, model, level=2, options=options, **sending)
        self._validator = validator
        self._receivers: dict[Replica, Receiver] = {}

    def connect(self, anew: bool) -> None:
        super().connect(anew)
        assert self.sender is not None
        self.sender.attach(self._coordinator.replicas)

    def prepare(self, replica: Replica) -> None:
        validator, sender = self._validator, self.sender
        assert sender is not None
        validator.check_engine(replica)
        if replica not in self._receivers:
            sink = FlatSink(validator.client_of(replica), validator.checkpoints.get(replica))
            self._receivers[replica] = sink.receiver(sender.address, replica.number, self._options)

    def _are_receivers_local(self) -> bool:
        return True

    def _receive(self, replica: Replica) -> None:
        pass

    def _close_sender(self) -> None:
        while self._receivers:
            self._receivers.popitem()[1].close()
        super()._close_sender()


class GatheredTransfer(Transfer):
    """Level 1, for one update. Every rank goes through the same tensors, and gives them to the engines it drives."""

    def __init__(
        self, coordinator: Coordinator, validator: Validator, tensors: Iterable[Named], group_bytes: int
    ) -> None:
        self.names: set[str] = set()  # Of those that have been sent.
        self._coordinator, self._validator = coordinator, validator
        self._tensors, self._group_bytes = tensors, group_bytes
        self._errors: dict[Replica, Exception] = {}

    def prepare(self, replica: Replica) -> None:
        self._validator.check_engine(replica)
        checkpoint = self._validator.checkpoints.get(replica)
        if checkpoint is not None and isinstance(self._tensors, Collection):  # An iterator shows its tensors only once.
            checkpoint.check(self._tensors)
            self._validator.check_complete(replica, dict(self._tensors))

    def start(self, version: int, replicas: Sequence[int]) -> None:
        own = [replica for number, replica in self._coordinator.replicas.items() if number in replicas]
        digests = self._coordinator.all_gather(lambda: self._send(own))
        if others := [rank for rank, digest in enumerate(digests) if digest != digests[0]]:
            raise InputError(f"trainer ranks 0 and {others[0]} were given different tensors, or in another order")

    def deliver(self, replica: Replica, started: Future[None]) -> None:
        started.result()
        if replica in self._errors:
            raise self._errors[replica]
        if left := self._validator.check_complete(replica, self.names):
            log.warning("The update leaves %s unchanged in %s", some_of(sorted(left)), replica)

    def _send(self, replicas: list[Replica]) -> str:
        """Returns a digest of the names, shapes and types."""
        digest, validator = hashlib.sha256(), self._validator
        with watching(self._tensors) as check_unchanged:
            for group in groups(self._tensors, self._group_bytes):
                digest.update(repr([(name, tuple(tensor.shape), tensor.dtype) for name, tensor in group]).encode())
                self.names.update(name for name, _ in group)
                whole = [(name, t.full_tensor() if isinstance(t, DTensor) else t) for name, t in group]
                for replica in [replica for replica in replicas if replica not in self._errors]:
                    try:
                        validator.load(replica, whole)
                    except Exception as error:
                        self._errors[replica] = error  # The other ranks still need this one in their gathers.
            if not self.names:
                raise InputError("there are no tensors to send; was the iterator used before?")
            check_unchanged()
        return digest.hexdigest()
