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
from reshard._transfer.callbacks import SinkCallbacks
from reshard._transfer.in_process import LocalEndpoint
from reshard._transfer.link import EngineLink
from reshard._utils.arguments import MOST_REPLICAS, rank_among, whole_number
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
        options = options or Options()
        self._sink = model if isinstance(model, Sink) else ModuleSink(model)
        replica = whole_number("replica", replica, 0, MOST_REPLICAS - 1)
        self._callbacks = SinkCallbacks(self._sink, *rank_among(rank, world_size), replica, options, staged)
        self._staged = self._callbacks.staged
        self._link = EngineLink(RendezvousClient(place, Token.find(options.token)), self._callbacks)
        self._lifetime = Lifetime("Receiver")
        self._closed = False
        self._local = LocalEndpoint(place, self._callbacks)

    @property
    def version(self) -> int | None:
        """What the weights are. None before the first update, while one writes them, after one that failed part-way,
        and while the sink says that it has no weights."""
        version = self._callbacks.record.version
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
            if not self._has_local_sender():
                self._link.connect()

    def receive(self) -> Report:
        """Waits for the trainer's next update, and returns when every rank of this replica has it."""
        self._callbacks.result_slot.engine = threading.current_thread()
        report = self._receive()
        if self._staged:
            self._staged.confirm(report)
        torch.clear_autocast_cache()  # Or a thread within torch.autocast would go on with its casts of the old weights.
        return report

    def swap(self, version: int | None = None) -> Report:
        """Puts the staged update into the engine, on any thread and with no word to another process.

        Raises InputError, and changes nothing, if no update is staged, or one other than `version`.
        """
        if not self._staged:
            raise InputError("swap() needs a Receiver with staged=True")
        with self._lifetime.call():
            report = self._staged.swap(version)
        torch.clear_autocast_cache()
        return report

    def audit(self) -> Audit:
        """Reads the engine's memory again, padding included, with no word to another process.

        Raises SystemError, which names the tensor, unless it is what the last update wrote. The engine then has no
        version. Any other ranks of the replica in this process are read too, and lose theirs with it.
        """
        if (version := self._callbacks.record.version) is None:
            raise InputError("there is nothing to audit: the engine has no version")
        if not self._callbacks.audit or self.staged_version is not None:
            raise InputError(f"version {version} cannot be audited, as its connection has closed or staged another")
        with self._lifetime.call():
            return self._callbacks.audit(version)

    def close(self) -> None:
        """Also ends a `receive` on another thread. The replica leaves, and the trainer goes on with any others."""
        if self._lifetime.is_inherited:
            return
        self._closed = True
        self._local.close()
        self._interrupt()

    def __enter__(self) -> "Receiver":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _receive(self) -> Report:
        with self._lifetime.call(self._link.interrupt, self._callbacks.result_slot.cancel_wait):
            if not self._has_local_sender():
                return self._link.receive()
            self._callbacks.finish_work()  # The sender's thread knows nothing of what this one has queued.
            if update := self._callbacks.result_slot.collect():
                return update.result()
        timeout = self._callbacks.options.timeout
        raise PeerError(f"the trainer began no update within {timeout:g} s; in one thread, send first")

    def _interrupt(self) -> None:
        self._callbacks.result_slot.cancel_wait()
        self._link.close()

    def _has_local_sender(self) -> bool:
        if self._closed:
            raise InputError("the receiver is closed")
        return bool(self._callbacks.result_slot) or self._local.has_sender()
