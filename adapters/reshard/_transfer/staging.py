"""A StagedSink takes an update into host memory, and hands it to another sink later."""

import threading
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import replace

import torch

from reshard._endpoints import Aftermath, Group, Sink
from reshard._errors import Error, InputError
from reshard._layout import Buffer, Offer
from reshard._report import Report
from reshard._transfer.memory.exporter import check_unmoved
from reshard._transfer.memory.group_views import GroupViews
from reshard._transfer.memory.guard import Guard
from reshard._transfer.staged_shards import StagedShards, copy_all, host_memory
from reshard._transfer.weight_record import WeightRecord
from reshard._utils.cuda import GpuChoice, finish, gpu_among


class StagedSink(Sink):
    def __init__(self, sink: Sink, choice: GpuChoice) -> None:
        self._sink = sink
        self._choice = choice
        self._lock = threading.Lock()  # A swap holds it throughout, so the next update waits for its end.
        self._offer: Offer | None = None
        self._buffers: Sequence[Buffer] = ()
        self._shards = StagedShards((), None)
        self._has_deltas = False
        self._groups: list[tuple[torch.Tensor, GroupViews]] = []
        self._taken = 0
        self._lent: torch.Tensor | None = None  # Where the inner sink wants its groups.
        self._committed: int | None = None
        self.report: Report | None = None
        """Of the update that can be swapped in."""
        self.record = WeightRecord()  # Of the inner sink.

    def describe(self, offer: Offer) -> Sequence[Buffer]:
        with self._lock:
            self._discard()
            self._groups, self._lent = [], None
            # Describing may disturb an engine, which is serving when a lost connection is made again.
            if offer != self._offer:
                self._offer, self._shards = None, StagedShards((), None)
                self._buffers = list(self._sink.describe(offer))
                self._shards = StagedShards([one for one in self._buffers if one.delivery == "shards"], offer.only)
                self._offer = offer
                self.record.expect(self._buffers, offer, self._sink.left_unchanged())
            return self._buffers

    def expect_deltas(self, delta: bool) -> None:
        """When connecting, as it takes memory on the engine's GPU."""
        with self._lock, suppress(Error):  # A staged engine may run where our kernels do not.
            self._has_deltas = False
            if delta:
                self._has_deltas = self._shards.use_deltas(self._choice.or_else(self._sink.gpu_index))

    def begin(self, version: int) -> Sequence[torch.Tensor]:
        with self._lock:
            self._discard()
            self._taken = 0
        return self._shards.memory

    def take(self, group: Group) -> None:
        # The groups of a connection are the same in every update.
        if self._taken == len(self._groups):
            kept = host_memory(group.flat.shape, torch.uint8, True)
            contents = [(name, tensor.dtype, tuple(tensor.shape)) for name, tensor in group]
            memory = kept if self._lent is None else self._lent[: len(kept)]
            self._groups.append((kept, GroupViews(memory, contents, group.offsets)))
        kept, views = self._groups[self._taken]
        kept.copy_(group.flat)
        views.current()  # If they must be made anew, now is better than in the pause.
        self._taken += 1

    def commit(self, version: int) -> None:
        with self._lock:
            self._find_changes()
            self._committed = version

    def abort(self, aftermath: Aftermath) -> None:
        with self._lock:
            self._discard()

    def has_weights(self) -> bool:
        return self.record.is_repairable and self._sink.has_weights()

    def confirm(self, report: Report) -> None:
        """The update has succeeded on every rank. Until then, `commit` may still be followed by `abort`."""
        with self._lock:
            if self._committed == report.version:
                self.report = report

    def swap(self, version: int | None) -> Report:
        with self._lock:
            if (report := self.report) is None:
                raise InputError("no version is staged: receive() must return before each swap()")
            if version not in (None, report.version):
                raise InputError(f"version {version} is not staged; version {report.version} is")
            has_weights = self.has_weights()
            if self.record.is_partial and not has_weights:
                raise InputError(f"the engine has lost its weights, and version {report.version} has only some of them")
            start = time.perf_counter()
            tensors = self._sink.begin(report.version)
            aftermath: Aftermath = "untouched"
            try:
                with closing(Guard(tensors)) as guard:
                    self._shards.check(guard)
                    if not has_weights:
                        self._shards.forget_changes()
                    # A loader may change the groups that it is given, so there is no second try from here on.
                    self._discard()
                    aftermath = "incomplete"
                    self.record.mark_incomplete()
                    self._shards.write(guard.tensors)
                    check_unmoved(guard, self._shards.buffers)
                self._hand_over_groups()
                self._sink.commit(report.version)
                finish(self._choice.or_else(self._sink.gpu_index))
            except BaseException:
                self._sink.abort(aftermath)
                raise
            self.record.commit(report.version)
            return replace(report, pause=time.perf_counter() - start)

    def memory_for_groups(self, size: int) -> torch.Tensor | None:
        self._lent = self._sink.memory_for_groups(size)
        return None

    def _discard(self) -> None:
        self._committed = self.report = None

    def _find_changes(self) -> None:
        self._shards.forget_changes()
        # As when the sink does not show its weights. The swap then copies everything, and meets any fault that lasts.
        with suppress(Exception):
            if self._has_deltas and self.has_weights():
                pairs = zip(self._buffers, self._sink.weights(), strict=True)
                self._shards.compare([tensor for buffer, tensor in pairs if buffer.delivery == "shards"])

    def _hand_over_groups(self) -> None:
        for kept, views in self._groups:
            if self._lent is not None:
                copy_all([self._lent[: len(kept)]], [kept], gpu_among([self._lent]))
            self._sink.take(views.current())
