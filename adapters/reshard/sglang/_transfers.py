"""Levels 1 and 2, which give whole tensors to SGLang's own loader. Level 3 is the SenderTransfer of any engine."""

import hashlib
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from torch.distributed.tensor import DTensor

from reshard._control import Coordinator, Replica, SenderTransfer, Transfer
from reshard._engines.weight_state import WeightState
from reshard._errors import InputError
from reshard._options import Options
from reshard._transfer.receiver import Receiver
from reshard.sglang._client import Client
from reshard.sglang._whole.checkpoint import Checkpoint, read_config
from reshard.sglang._whole.groups import Named, groups
from reshard.sglang._whole.sink import FlatSink
from reshard.sglang._whole.watch import watching


def client_of(replica: Replica) -> Client:
    assert isinstance(replica.client, Client)
    return replica.client


class Validator:
    """Refuses whole tensors that an engine would die of, or pass over in silence."""

    def __init__(
        self,
        checkpoint: str | Path | None,
        validate: bool,
        options: Options,
        client_of: Callable[[Replica], Client] = client_of,
    ) -> None:
        """`checkpoint` and `validate` are as for an Updater."""
        self.client_of, self.is_whole_model = client_of, options.only is None
        self.checkpoints: dict[Replica, Checkpoint] = {}  # What each engine's tensors are compared with.
        self._path, self._validate = checkpoint, validate

    def check_engine(self, replica: Replica) -> None:
        """It is repeated for each update, as the engine may have been started anew with other arguments."""
        client = self.client_of(replica)
        client.check_takes_whole_tensors(self._path)
        if replica.weights is not WeightState.VALID:
            client.refuse_subset()
        if self._validate and replica not in self.checkpoints:
            self.checkpoints[replica] = Checkpoint(self._path or client.model_path)


def flat_sink(client: Client, checkpoint: Checkpoint | None) -> FlatSink:
    return FlatSink(client.bucket, client.load, checkpoint, None if checkpoint else read_config(client.model_path))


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
            sink = flat_sink(validator.client_of(replica), validator.checkpoints.get(replica))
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
            if self._validator.is_whole_model:
                checkpoint.check_complete(dict(self._tensors))

    def start(self, version: int, replicas: Sequence[int]) -> None:
        own = [replica for number, replica in self._coordinator.replicas.items() if number in replicas]
        digests = self._coordinator.all_gather(lambda: self._send(own))
        if others := [rank for rank, digest in enumerate(digests) if digest != digests[0]]:
            raise InputError(f"trainer ranks 0 and {others[0]} were given different tensors, or in another order")

    def deliver(self, replica: Replica, started: Future[None]) -> None:
        started.result()
        if replica in self._errors:
            raise self._errors[replica]
        if replica in self._validator.checkpoints and self._validator.is_whole_model:
            self._validator.checkpoints[replica].check_complete(self.names)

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
                        if replica in validator.checkpoints:
                            validator.checkpoints[replica].check(whole)
                        validator.client_of(replica).load(whole)
                    except Exception as error:
                        self._errors[replica] = error  # The other ranks still need this one in their gathers.
            if not self.names:
                raise InputError("there are no tensors to send; was the iterator used before?")
            check_unchanged()
        return digest.hexdigest()
