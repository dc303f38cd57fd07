"""The C++ plan that moves the bytes, and the reports of its updates."""

import threading
import warnings
from collections.abc import Sequence
from dataclasses import replace

import torch.distributed as dist

from reshard._core import Session
from reshard._errors import InputError, SystemError
from reshard._rendezvous.messages import JoinResult
from reshard._report import Audit, Report, rank_name
from reshard._transfer import network
from reshard._transfer.callbacks import SourceCallbacks
from reshard._transfer.negotiate import NegotiatedLayouts
from reshard._utils.cuda import stream_handle

NCCL_OVERLAP = (
    "a send that does not block cannot use NCCL, which may deadlock with the trainer's own collectives; let it block, "
    'or use Options(transport="network")'
)


class Connection:
    """One process's part in moving the trainer's weights to `replicas`, which all have the same layout.

    In C++ they are one target, with their ranks one after another. Every process calls `open` and `update`.
    """

    def __init__(self, session: Session, layouts: NegotiatedLayouts, replicas: Sequence[int], uses_nccl: bool) -> None:
        """Only a trainer rank needs to know whether it `uses_nccl`."""
        self._session = session
        self._layouts = layouts
        self._replicas = tuple(replicas)
        self._uses_nccl = uses_nccl
        self._transports: tuple[str, ...] = ()
        self._is_new = True

    def open(self, joined: JoinResult, interrupted: threading.Event) -> None:
        session, layouts = self._session, self._layouts
        options = replace(layouts.options, timeout=joined.membership.options["timeout"])
        session.gather("checking for collectives", self._refuse_overlap)
        sources = [(layouts.source, layouts.trainer.rank)] if layouts.trainer else []
        targets = []
        if layouts.target:
            target = layouts.target.side_by_side(len(self._replicas))
            first = self._replicas.index(layouts.replica) * layouts.engine_ranks
            targets = [(target, first + one.rank) for one in layouts.sinks]
        for one in layouts.sinks:
            one.rank_name = f"target rank {one.rank}" + f" of replica {one.replica}" * (len(self._replicas) > 1)
        remarks = session.connect(sources, targets, layouts.sinks, options, layouts.gpu, layouts.frozen)
        network.connect(session, joined, interrupted)
        used = session.share("listing transports", ",".join(session.transports()))
        self._transports = tuple(sorted({name for names in used for name in names.split(",") if name}))
        for remark in remarks:
            warnings.warn(f"reshard: {remark}", RuntimeWarning, stacklevel=1)
        for one in layouts.sinks:
            one.connect(options, self._audit)

    def update(self, version: int, source: SourceCallbacks | None) -> Report:
        layouts = self._layouts
        if source:
            source.refusal = NCCL_OVERLAP if self._overlaps_collectives() else None
        fields = self._session.update(version, [source] if source else [], layouts.sinks, stream_handle(layouts.gpu))
        rank, replica = self._rank_of(fields.pop("slowest"))
        if layouts.is_staged:
            fields["pause"] = 0.0
        replicas = self._replicas if source else (layouts.replica,)
        is_new, self._is_new = self._is_new, False
        return Report(
            version=version,
            replicas=replicas,
            connect=0.0,
            slowest=rank_name(rank, replica, names_replica=len(self._replicas) > 1),
            slowest_rank=rank,
            slowest_replica=replica,
            fallbacks=layouts.fallbacks,
            left_unchanged=layouts.left_unchanged,
            checked=is_new and layouts.is_checked,
            trainer_ranks=layouts.membership.trainer_ranks,
            joined=dict.fromkeys(replicas, layouts.engine_ranks) if is_new else {},
            transports=self._transports,
            **fields,
        )

    def close(self) -> None:
        """The session can then have another connection."""
        self._session.disconnect()
        for one in self._layouts.sinks:
            one.disconnect()

    def _rank_of(self, process: int) -> tuple[int, int]:
        """Returns the rank that a process goes by, and its replica, which is -1 for the trainer."""
        membership = self._layouts.membership
        if process < membership.trainer_ranks:
            return process, -1
        replica, index = divmod(process - membership.trainer_ranks, len(membership.engine_processes))
        return membership.engine_processes[index], self._replicas[replica]

    def _overlaps_collectives(self) -> bool:
        is_training = self._layouts.trainer is not None and self._layouts.trainer.overlaps_training
        return self._uses_nccl and is_training and dist.is_initialized() and dist.get_world_size() > 1

    def _refuse_overlap(self) -> str:
        if self._overlaps_collectives():
            raise InputError(NCCL_OVERLAP)
        return ""

    def _audit(self, version: int) -> Audit:
        sinks, stream = self._layouts.sinks, stream_handle(self._layouts.gpu)
        shown = [one.show() for one in sinks]
        try:
            size, skipped = self._session.audit(version, [addresses for addresses, _ in shown], stream)
            derived = [one.audit_derived() for one in sinks]
        except SystemError:
            # It stops at the first fault, so none of the ranks here is known to be whole.
            for one in sinks:
                one.record.mark_all_dirty()
            raise
        size += sum(count for sizes in derived for count in sizes.values())
        skipped = [name for name in skipped if not any(name in sizes for sizes in derived)]
        skipped += sorted({name for one in sinks for name in one.left})
        return Audit(version=version, bytes=size, skipped=tuple(skipped))
