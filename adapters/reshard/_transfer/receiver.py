import threading

import torch

from reshard._endpoints import Sink
from reshard._errors import InputError, PeerError
from reshard._options import Options
from reshard._rendezvous.address import Address
from reshard._rendezvous.client import RendezvousClient
from reshard._rendezvous.token import Token
from reshard._report import Audit, Report
from reshard._trainers.torch.module import ModuleSink
from reshard._transfer import in_process
from reshard._transfer.callbacks import SinkCallbacks
from reshard._transfer.link import EngineLink
from reshard._transfer.staging import StagedSink
from reshard._utils.arguments import MOST_REPLICAS, rank_among, whole_number
from reshard._utils.cuda import GpuChoice
from reshard._utils.lifetime import Lifetime


class Receiver:
    """One rank of an engine replica. Every rank makes one, and calls `receive` for each update.

    `model` is a module with plain or DTensor parameters, which are written in place, or a Sink. If the same thread also
    makes a Sender for `address`, it is that sender's `send` that writes them, and `receive` only collects the report.

    With `staged`, an update goes into host memory while the engine serves, and `swap` then puts it in.
    If either side asks for deltas, it also reads the weights, which must then not be freed or written until the swap.
    """

    def __init__(
        self,
        model: torch.nn.Module | Sink,
        address: str,
        *,
        rank: int = 0,
        world_size: int = 1,
        replica: int = 0,
        staged: bool = False,
        options: Options | None = None,
    ) -> None:
        if not isinstance(model, torch.nn.Module | Sink):
            raise InputError(f"the model must be a torch.nn.Module or a reshard.Sink, not a {type(model).__name__}")
        place = Address.parse(address)
        if place.port == 0:
            raise InputError(f"{address} has no port; use the address of the Sender")
        self._options = options or Options()
        self._sink = sink = model if isinstance(model, Sink) else ModuleSink(model)
        choice = GpuChoice(self._options.device)
        self._staged = StagedSink(sink, choice) if staged else None
        # A staged update stays off the GPU, where the engine's own kernels and collectives are running.
        connected = GpuChoice("cpu") if staged else choice
        self._port = SinkCallbacks(
            self._staged or sink, *rank_among(rank, world_size), self._options.timeout, connected
        )
        replica = whole_number("replica", replica, 0, MOST_REPLICAS - 1)
        self._link = EngineLink(RendezvousClient(place, Token.find(self._options.token)), replica, self._options)
        self._link.host({self._port: self._options})
        self._seat = in_process.LocalReceiver(place, replica=replica, port=self._port, options=self._options)
        self._lifetime = Lifetime("Receiver")
        self._closed = False
        in_process.enter(self._seat)

    @property
    def version(self) -> int | None:
        """What the weights are. None before the first update, while one writes them, after one that failed part-way,
        and while the sink says that it has no weights."""
        version = (self._staged or self._port).version
        return version if version is not None and self._sink.has_weights() else None

    @property
    def staged_version(self) -> int | None:
        """What `swap` would put in. The next update discards it as soon as it begins."""
        report = self._staged.report if self._staged else None
        return report.version if report else None

    @property
    def is_connected(self) -> bool:
        """Whether it has a connection to a trainer in another process or thread. A PeerError usually ends that."""
        return self._link.is_connected

    def connect(self) -> None:
        """Waits for every rank of both sides, and plans the update. Otherwise the first `receive` does."""
        with self._lifetime.call(self._link.interrupt):
            if not self._is_lodger():
                self._link.connect()

    def receive(self) -> Report:
        """Waits for the trainer's next update, and returns when every rank of this replica has it."""
        self._port.result_slot.engine = threading.current_thread()
        report = self._receive()
        if self._staged:
            self._staged.confirm(report)
        return report

    def swap(self, version: int | None = None) -> Report:
        """Puts the staged update into the engine, on any thread and with no word to another process.

        Raises InputError, and changes nothing, if no update is staged, or one other than `version`.
        """
        if not self._staged:
            raise InputError("swap() needs a Receiver with staged=True")
        with self._lifetime.call():
            return self._staged.swap(version)

    def audit(self) -> Audit:
        """Reads the engine's memory again, padding included, with no word to another process.

        Raises SystemError, which names the tensor, unless it is what the last update wrote. The engine then has no
        version. Any other ranks of the replica in this process are read too, and lose theirs with it.
        """
        if (version := (self._staged or self._port).version) is None:
            raise InputError("there is nothing to audit: the engine has no version")
        if not self._port.audit or self.staged_version is not None:
            raise InputError(f"version {version} cannot be audited, as its connection has closed or staged another")
        with self._lifetime.call():
            return self._port.audit(version)

    def close(self) -> None:
        """Also ends a `receive` on another thread. The replica leaves, and the trainer goes on with any others."""
        if self._lifetime.is_inherited:
            return
        self._closed = True
        in_process.leave(self._seat)
        self._interrupt()

    def __enter__(self) -> "Receiver":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _receive(self) -> Report:
        with self._lifetime.call(self._link.interrupt, self._port.result_slot.dismiss):
            if not self._is_lodger():
                return self._link.receive()
            self._port.finish_work()  # The sender's thread knows nothing of what this one has queued.
            if update := self._port.result_slot.collect():
                return update.result()
        raise PeerError(f"the trainer began no update within {self._options.timeout:g} s; in one thread, send first")

    def _interrupt(self) -> None:
        self._port.result_slot.dismiss()
        self._link.close()

    def _is_lodger(self) -> bool:
        if self._closed:
            raise InputError("the receiver is closed")
        return bool(self._port.result_slot) or in_process.has_sender(self._seat)
