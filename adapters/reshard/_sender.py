import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, Literal, overload

import torch
import torch.distributed as dist

from reshard import _lodgers
from reshard._arguments import rank_among, whole_number
from reshard._endpoints import Source
from reshard._errors import InputError
from reshard._link import Link
from reshard._meeting.address import Address
from reshard._meeting.venue import open_alone, open_together
from reshard._options import Options
from reshard._patience import Result, fulfil
from reshard._ports import Loan, SourcePort, TrainerRank
from reshard._report import Report
from reshard._sending import Sending, results, start
from reshard._trainers import source_for


class Sender:
    """One rank of a trainer. Every rank makes one, and calls `send` with the same version.

    `model` is an FSDP1, FSDP2 or plain module, Megatron's chunks, or a Source. Rank 0 listens at `address`, which is
    "host:port". `replicas` is the number of engines to feed. `rank` and `world_size` default to torch.distributed's.
    Megatron's names need a Hugging Face `config`: an object, a dict or a path. The default is the engine's.
    """

    def __init__(
        self,
        model: torch.nn.Module | Sequence[torch.nn.Module] | Source,
        address: str,
        *,
        replicas: int = 1,
        config: str | os.PathLike[str] | Any | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        options: Options | None = None,
    ) -> None:
        options = options or Options()
        replicas = whole_number("replicas", replicas, 1, 4096)
        if (rank is None) != (world_size is None):
            raise InputError("give both rank and world_size, or neither")
        is_whole_job = rank is None and dist.is_initialized()
        if rank is None:
            rank, world_size = (dist.get_rank(), dist.get_world_size()) if is_whole_job else (0, 1)
        self._trainer = TrainerRank(source_for(model, config), *rank_among(rank, world_size))
        self._venue = (
            open_together(Address.parse(address), replicas, options.timeout)
            if is_whole_job
            else open_alone(Address.parse(address), self._trainer.rank, replicas, options.timeout)
        )
        self._links = [Link(self._venue, replica, options, self._trainer) for replica in range(replicas)]
        self._sending: Sending | None = None
        self._seat = _lodgers.Seat(self._venue.address)
        _lodgers.enter(self._seat)

    @property
    def address(self) -> str:
        """What the receivers need. If the port was given as 0, this has the one that was chosen."""
        return str(self._venue.address)

    def connect(self) -> None:
        """Waits for every rank of every replica, and plans the update. Otherwise the first `send` does."""
        self._get_ready()
        futures: list[Future[Any]] = [Future() for _ in self._links]
        self._run([link.connect for link in self._links], futures, blocking=True)
        results(self._links, futures)

    @overload
    def send(self, version: int, *, blocking: Literal[True] = True) -> Report: ...
    @overload
    def send(self, version: int, *, blocking: Literal[False]) -> Sending: ...
    def send(self, version: int, *, blocking: bool = True) -> Report | Sending:
        """Updates every replica, side by side. If one fails, its error is raised when the others have finished."""
        version = whole_number("version", version, -(1 << 63), (1 << 63) - 1)
        self._get_ready()
        loan = Loan(self._trainer, version, len(self._links))
        futures: list[Future[Report]] = [Future() for _ in self._links]
        for link, future in zip(self._links, futures, strict=True):
            for sink in link.sinks:
                sink.mailbox.post(future)
        self._run([partial(link.send, version, SourcePort(loan)) for link in self._links], futures, blocking)
        self._sending = Sending(self._links, futures, loan.released)
        return self._sending.result() if blocking else self._sending

    def close(self) -> None:
        """Finishes an update that is under way, and frees the address. Receivers that wait get a PeerError."""
        if not self._links:
            return
        try:
            self._finish_sending()
        finally:
            for seat in _lodgers.lodgers_of(self._seat):
                seat.port.mailbox.hang_up(f"trainer rank {self._trainer.rank} has closed the connection")
            _lodgers.leave(self._seat)
            for link in self._links:
                link.close()
            self._links = []
            self._venue.close()

    def __enter__(self) -> "Sender":
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind is KeyboardInterrupt and self._sending:
            self._sending._stop()
        self.close()

    def _finish_sending(self) -> None:
        sending, self._sending = self._sending, None
        if sending:
            sending._finish()

    def _get_ready(self) -> None:
        if not self._links:
            raise InputError("the sender is closed")
        self._finish_sending()
        lodgers = _lodgers.lodgers_of(self._seat)
        for seat in lodgers:
            if seat.replica >= len(self._links):
                raise InputError(f"there is no replica {seat.replica}: the sender has {len(self._links)}")
        for replica, link in enumerate(self._links):
            link.host({seat.port: seat.options for seat in lodgers if seat.replica == replica})

    def _run(self, actions: Sequence[Callable[[], Result]], futures: Sequence[Future[Result]], blocking: bool) -> None:
        # A sink in this process is best called on the thread that made it.
        own = max(range(len(actions)), key=lambda replica: bool(self._links[replica].sinks)) if blocking else None
        for replica, (action, future) in enumerate(zip(actions, futures, strict=True)):
            if replica != own:
                start(action, future)
        if own is not None:
            fulfil(futures[own], actions[own])
