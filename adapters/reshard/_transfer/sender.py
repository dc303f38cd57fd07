import os
import threading
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Literal, overload

import torch
import torch.distributed as dist

from reshard._endpoints import Source
from reshard._errors import InputError
from reshard._options import Options
from reshard._rendezvous.address import Address
from reshard._rendezvous.bootstrap import open_in_job, open_standalone
from reshard._rendezvous.server import RendezvousServer
from reshard._rendezvous.token import Token
from reshard._report import Report
from reshard._trainers import source_for
from reshard._trainers.selection import Selection
from reshard._transfer.in_process import LocalEndpoint
from reshard._transfer.lease import TrainerRank, WeightLease
from reshard._transfer.membership import ReplicaLinks
from reshard._transfer.scheduler import TransferScheduler
from reshard._transfer.sending import Sending
from reshard._utils.arguments import MOST_REPLICAS, rank_among, whole_number
from reshard._utils.cuda import GpuChoice, forked_stream
from reshard._utils.lifetime import Lifetime


class Sender:
    """One rank of a trainer. Every rank makes one, and calls `send` with the same version.

    `model` is an FSDP1, FSDP2 or plain module, Megatron's chunks, or a Source. Rank 0 listens at `address`, which is
    "host:port". `replicas` is the number of engines that the first update waits for; others can join later.
    `rank` and `world_size` default to torch.distributed's.
    Megatron's names need a Hugging Face `config`: an object, a dict or a path. The default is the engine's.
    A model with PEFT's LoRA is sent `merged`, or else just its `adapters` are.
    `exclude` has shell patterns for tensors to leave out, and `rename` maps prefixes of the others' names to new ones.
    """

    def __init__(
        self,
        model: torch.nn.Module | Sequence[torch.nn.Module] | Source,
        address: str,
        *,
        replicas: int = 1,
        config: str | os.PathLike[str] | Any | None = None,
        lora: Literal["merged", "adapters"] = "merged",
        exclude: Collection[str] = (),
        rename: Mapping[str, str] | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        options: Options | None = None,
    ) -> None:
        options = options or Options()
        replicas = whole_number("replicas", replicas, 1, MOST_REPLICAS)
        if (rank is None) != (world_size is None):
            raise InputError("give both rank and world_size, or neither")
        is_whole_job = rank is None and dist.is_initialized()
        if rank is None:
            rank, world_size = (dist.get_rank(), dist.get_world_size()) if is_whole_job else (0, 1)
        source, selection = source_for(model, config, lora), Selection.of(exclude, rename)
        self._trainer = TrainerRank(source, *rank_among(rank, world_size), GpuChoice(options.device), selection)
        place, token = Address.parse(address), Token.find(options.token)
        if is_whole_job:
            self._rendezvous = open_in_job(place, token, options.timeout)
        else:
            self._rendezvous = open_standalone(place, self._trainer.rank, token)
        self._links = ReplicaLinks(self._rendezvous, replicas, options, self._trainer)
        self._lifetime = Lifetime("Sender")
        self._caller: int | None = None  # The thread that is in `send` or `connect`.
        self._must_close = self._closed = False
        self._sending: Sending | None = None
        self._local = LocalEndpoint(self._rendezvous.address)

    @property
    def address(self) -> str:
        """What the receivers need. If the port was given as 0, this has the one that was chosen."""
        return str(self._rendezvous.address)

    def connect(self, *, replicas: Iterable[int] | None = None) -> None:
        """Waits for every rank of every replica, and plans the update. Otherwise the first `send` does."""
        chosen = _numbers_of(replicas)
        with self._call():
            self._prepare(overlaps_training=False)
            self._trainer.find_gpu()
            TransferScheduler(self._links, chosen, None).run()

    @overload
    def send(
        self, version: int, *, blocking: Literal[True] = True, replicas: Iterable[int] | None = None
    ) -> Report: ...
    @overload
    def send(self, version: int, *, blocking: Literal[False], replicas: Iterable[int] | None = None) -> Sending: ...
    def send(self, version: int, *, blocking: bool = True, replicas: Iterable[int] | None = None) -> Report | Sending:
        """Updates the replicas, side by side. If one fails, its error is raised when the others have finished.

        `replicas` names exactly those to update. The default is those that are there, as docs/failures.md has it.
        On a GPU, the weights are read after the work that is now on the current stream.
        """
        logs = self._trainer.rank == 0
        sending = self._send(version, replicas, blocking=blocking, overlaps_training=not blocking, logs=logs)
        return sending.result() if blocking else sending

    def start(self, version: int, replicas: Iterable[int]) -> Sending:
        """Sends in the background, for a caller that drives the engines meanwhile, and does not train.

        So it may use NCCL, unlike a `send` that does not block. It leaves the update's log line to the caller.
        """
        return self._send(version, replicas, blocking=False, overlaps_training=False, logs=False)

    def interrupt(self, replica: int) -> None:
        """Fails this replica's part of the update that is under way, or else of the next. Any thread may call it."""
        self._links[replica].interrupt()
        for sink in self._local.sinks():
            if sink.replica == replica:
                sink.result_slot.cancel_wait()

    def is_stuck(self) -> bool:
        """Whether the call under way on another thread has outlasted all its deadlines, as in a source that hangs."""
        return self._links.is_stuck()

    def attach(self, replicas: Iterable[int]) -> None:
        """Has `send` write these replicas' ranks in this process, although other threads make their receivers."""
        self._local.attached = frozenset(replicas)

    def is_receiver_waiting(self, replica: int) -> bool:
        """Whether a receiver that this sender writes itself is in `receive`, for this replica."""
        return any(sink.result_slot.is_awaited for sink in self._local.sinks() if sink.replica == replica)

    def close(self) -> None:
        """Finishes an update that is under way, and frees the address. Receivers that wait get a PeerError.

        In a signal handler that has broken into `send` or `connect`, it fails that call, which then closes.
        """
        if self._closed or self._lifetime.is_inherited:
            return
        if self._caller == threading.get_ident():
            self._must_close = True
            self._links.interrupt()
            return
        try:
            self._finish_sending()
        finally:
            for sink in self._local.sinks():
                sink.result_slot.close_with(f"trainer rank {self._trainer.rank} has closed the connection")
            self._local.close()
            self._links.close()
            self._closed = True
            if isinstance(self._rendezvous, RendezvousServer):
                self._rendezvous.close()

    def __enter__(self) -> "Sender":
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind is KeyboardInterrupt and self._sending and not self._lifetime.is_inherited:
            self._sending.cancel()
        self.close()

    def _send(
        self, version: int, replicas: Iterable[int] | None, *, blocking: bool, overlaps_training: bool, logs: bool
    ) -> Sending:
        version = whole_number("version", version, -(1 << 63), (1 << 63) - 1)
        chosen = _numbers_of(replicas)
        with self._call():
            self._prepare(overlaps_training)
            self._sending = sending = Sending(self._links, self._lifetime, WeightLease(self._trainer, version), chosen)
            # Were the update to wait for a later collective, it would wait for ranks that may be waiting for it.
            with forked_stream(self._trainer.gpu if overlaps_training else None):
                sending._start(blocking=blocking, logs=logs)
            return sending

    @contextmanager
    def _call(self) -> Iterator[None]:
        with self._lifetime.call(self._links.interrupt):
            if self._caller == threading.get_ident():
                raise InputError("an update cannot begin from within another")
            try:
                self._caller = threading.get_ident()
                yield
            finally:
                self._caller = None
                if self._must_close:
                    self.close()

    def _prepare(self, overlaps_training: bool) -> None:
        if self._closed:
            raise InputError("the sender is closed")
        self._finish_sending()
        self._links.set_local_sinks(self._local.sinks())
        self._trainer.overlaps_training = overlaps_training

    def _finish_sending(self) -> None:
        sending, self._sending = self._sending, None
        if sending:
            sending._finish()


def _numbers_of(replicas: Iterable[int] | None) -> list[int] | None:
    if replicas is None:
        return None
    if not isinstance(replicas, Iterable) or not (listed := list(replicas)):
        raise InputError(f"replicas must be a list of one or more replicas' numbers, not {replicas!r}")
    return sorted({whole_number("a replica", replica, 0, MOST_REPLICAS - 1) for replica in listed})
