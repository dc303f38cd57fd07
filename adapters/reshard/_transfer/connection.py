import re
import threading
import warnings
from collections.abc import Sequence
from dataclasses import replace

import torch.distributed as dist

from reshard._core import Session
from reshard._errors import InputError, SystemError
from reshard._rendezvous.messages import JoinResult
from reshard._report import Audit, Report
from reshard._transfer import network
from reshard._transfer.callbacks import SourceCallbacks
from reshard._transfer.lora import agree_on_frozen
from reshard._transfer.negotiate import NegotiatedLayouts
from reshard._utils.cuda import stream_handle

OVERLAP = (
    "a send that does not block cannot use NCCL, which may deadlock with the trainer's own collectives; let it block, "
    'or use Options(transport="network")'
)


class Connection:
    """One process's part in the plan that moves the trainer's weights to `replicas`, which are all as described.

    In C++ they are one target, with their ranks one after another.
    """

    def __init__(self, session: Session, ends: NegotiatedLayouts, replicas: Sequence[int], uses_nccl: bool) -> None:
        """Only a trainer rank needs to know whether it `uses_nccl`."""
        self._session = session
        self._ends = ends
        self._replicas = tuple(replicas)
        self._uses_nccl = uses_nccl
        self._names: Sequence[str] = ()
        self._transports: tuple[str, ...] = ()
        self._is_new = True

    def open(self, meeting: JoinResult, interrupted: threading.Event) -> None:
        """Collective."""
        session, ends = self._session, self._ends
        self._names = meeting.roster.names
        options = replace(ends.options, timeout=meeting.roster.options["timeout"])
        session.gather("checking for collectives", self._refuse_overlap)
        trainers = [ends.trainer] if ends.trainer else []
        targets = []
        if ends.target:
            target = ends.target.side_by_side(len(self._replicas))
            first = self._replicas.index(ends.replica) * ends.engine_processes
            targets = [(target, first + port.rank) for port in ends.sinks]
        detours = session.connect(
            [(ends.source, trainer.rank) for trainer in trainers],
            targets,
            ends.sinks,
            options,
            ends.gpu,
            agree_on_frozen(session, ends.source, [trainer.source for trainer in trainers if options.digest]),
        )
        network.connect(session, meeting, interrupted)
        used = session.share("listing transports", ",".join(session.transports()))
        self._transports = tuple(sorted({name for names in used for name in names.split(",") if name}))
        for detour in detours:
            warnings.warn(f"reshard: {detour}", RuntimeWarning, stacklevel=1)
        for port in ends.sinks:
            port.audit = self._audit
            port.keeps_groups = bool(options.keep_device_memory)
            port.expect_deltas(options.delta)

    def update(self, version: int, source: SourceCallbacks | None) -> Report:
        """Collective."""
        ends = self._ends
        if source:
            source.objection = self._objection()
        fields = self._session.update(version, [source] if source else [], ends.sinks, stream_handle(ends.gpu))
        fields["slowest"] = self._names[fields["slowest"]]
        if ends.is_staged:
            fields["pause"] = 0.0
        replicas = self._replicas if source else (ends.replica,)
        is_new, self._is_new = self._is_new, False
        return Report(
            version=version,
            replicas=replicas,
            connect=0.0,
            fallbacks=ends.fallbacks,
            checked=is_new and ends.is_checked,
            trainer_ranks=ends.roster.trainer_ranks,
            joined=dict.fromkeys(replicas, ends.engine_ranks) if is_new else {},
            transports=self._transports,
            **fields,
        )

    def close(self) -> None:
        """The session can then have another."""
        self._session.disconnect()
        for port in self._ends.sinks:
            port.disconnect()

    def _objection(self) -> str | None:
        trains_on = self._ends.trainer is not None and self._ends.trainer.trains_on
        return (
            OVERLAP if self._uses_nccl and trains_on and dist.is_initialized() and dist.get_world_size() > 1 else None
        )

    def _refuse_overlap(self) -> str:
        if objection := self._objection():
            raise InputError(objection)
        return ""

    def _audit(self, version: int) -> Audit:
        ends = self._ends
        shown = [port.show() for port in ends.sinks]
        try:
            size, skipped = self._session.audit(version, [addresses for addresses, _ in shown], stream_handle(ends.gpu))
            derived = [port.audit_derived() for port in ends.sinks]
        except SystemError as error:
            # It stops at the first fault, so none of the ranks here is known to be whole.
            for port in ends.sinks:
                port.lose_version()
            error.args = (in_own_ranks(str(error), self._replicas, ends.engine_processes),)
            raise
        size += sum(count for sizes in derived for count in sizes.values())
        skipped = [name for name in skipped if not any(name in sizes for sizes in derived)]
        return Audit(version=version, bytes=size, skipped=tuple(skipped))


def in_own_ranks(message: str, replicas: Sequence[int], ranks: int) -> str:
    """One from C++ about a target of several `replicas` with `ranks` each, numbered as those replicas have it."""

    def renumber(match: re.Match[str]) -> str:
        place, rank = divmod(int(match[1]), ranks)
        return f"target rank {rank} of replica {replicas[place]}" if place < len(replicas) else match[0]

    return re.sub(r"target rank (\d{1,9})", renumber, message) if len(replicas) > 1 else message
