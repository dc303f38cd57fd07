"""A sink that takes an update into host memory, and hands it to another sink later. It mirrors <reshard/staged.h>."""

import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import torch

from reshard._endpoints import Aftermath, Group, Sink
from reshard._errors import Error, InputError
from reshard._layout import Buffer, Offer
from reshard._report import Report
from reshard._transfer.memory.exporter import check_apart, check_count, check_tensors, check_unmoved, moved
from reshard._transfer.memory.group_views import GroupViews
from reshard._transfer.memory.guard import Guard
from reshard._transfer.patch import Patch
from reshard._transfer.weight_record import WeightRecord
from reshard._utils.cuda import GpuChoice, finish


class StagedSink(Sink):
    def __init__(self, sink: Sink, choice: GpuChoice) -> None:
        self._sink = sink
        self._choice = choice
        self._lock = threading.Lock()  # A swap holds it throughout, so the next update waits for its end.
        self._offer: Offer | None = None
        self._buffers: Sequence[Buffer] = ()
        self._shards: Sequence[Buffer] = ()
        self._memory: Sequence[torch.Tensor] = ()  # For each of the shards.
        self._groups: list[tuple[torch.Tensor, GroupViews]] = []
        self._checked = b""  # The fingerprints of the engine's tensors, when they last passed.
        self._taken = 0
        self._lent: torch.Tensor | None = None  # Where the inner sink wants its groups.
        self._committed: int | None = None
        self._patch: Patch | None = None
        self.report: Report | None = None
        """Of the update that can be swapped in."""
        self.record = WeightRecord()  # Of the inner sink.

    def describe(self, offer: Offer) -> Sequence[Buffer]:
        with self._lock:
            self._discard()
            self._groups, self._lent = [], None
            # Describing may disturb an engine, which is serving when a lost connection is made again.
            if offer != self._offer:
                self._offer, self._memory, self._patch, self._checked = None, (), None, b""
                self._buffers = list(self._sink.describe(offer))
                self._shards = [buffer for buffer in self._buffers if buffer.delivery == "shards"]
                self._memory = [host_memory(one.shape, one.dtype, is_covered(one, offer.only)) for one in self._shards]
                self._offer = offer
                self.record.expect(self._buffers, offer)
            return self._buffers

    def expect_deltas(self, delta: bool) -> None:
        """When connecting, as it takes memory on the engine's GPU."""
        with self._lock, suppress(Error):  # A staged engine may run where our kernels do not.
            if not (delta and self._shards) or self.record.is_partial:
                self._patch = None
            elif not self._patch:
                self._patch = Patch(self._shards, self._memory, self._choice.or_else(self._sink.gpu_index))

    def begin(self, version: int) -> Sequence[torch.Tensor]:
        with self._lock:
            self._discard()
            self._taken = 0
        return self._memory

    def take(self, group: Group) -> None:
        # The groups of a connection are the same in every update.
        if self._taken == len(self._groups):
            kept = host_memory(group.flat.shape, torch.uint8, True)
            contents = [(name, tensor.dtype, tuple(tensor.shape)) for name, tensor in group]
            home = kept if self._lent is None else self._lent[: len(kept)]
            self._groups.append((kept, GroupViews(home, contents, group.offsets)))
        kept, views = self._groups[self._taken]
        kept.copy_(group.flat)
        views.current()  # If they must be made anew, now is better than in the pause.
        self._taken += 1

    def commit(self, version: int) -> None:
        with self._lock:
            self._find_patch()
            self._committed = version

    def abort(self, aftermath: Aftermath) -> None:
        with self._lock:
            self._discard()

    def has_weights(self) -> bool:
        return self.record.is_repairable and self._sink.has_weights()

    def weights(self) -> Sequence[torch.Tensor | None]:
        return self._sink.weights()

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
                with Guard(tensors) as guard:
                    self._check(guard)
                    patch = self._patch if has_weights and self._patch and self._patch.accepts(guard) else None
                    # A loader may change the groups that it is given, so there is no second try from here on.
                    self._discard()
                    aftermath = "incomplete"
                    self.record.mark_incomplete()
                    if not (patch and patch.apply()):
                        self._write_shards(tensors)
                    check_unmoved(guard, self._shards)
                self._hand_over_groups()
                self._sink.commit(report.version)
                finish(self._choice.or_else(self._sink.gpu_index))
            except BaseException:
                self._sink.abort(aftermath)
                raise
            self.record.commit(report.version)
            return replace(report, pause=time.perf_counter() - start)

    def checks_layout(self) -> bool:
        return self._sink.checks_layout()

    def audit_derived(self) -> Mapping[str, int]:
        return self._sink.audit_derived()

    def needs_power_of_two_scales(self) -> bool:
        return self._sink.needs_power_of_two_scales()

    def config_json(self) -> str | None:
        return self._sink.config_json()

    def fallback_reasons(self) -> Mapping[str, str]:
        return self._sink.fallback_reasons()

    def loader_reads(self) -> Mapping[str, bool]:
        return self._sink.loader_reads()

    def memory_for_groups(self, size: int) -> torch.Tensor | None:
        self._lent = self._sink.memory_for_groups(size)
        return None

    def _discard(self) -> None:
        self._committed = self.report = None

    def _check(self, guard: Guard) -> None:
        check_count(guard.tensors, self._shards)
        if not self._checked or moved(self._checked, guard.fingerprints):
            check_tensors(guard.tensors, self._shards)
            check_apart(guard.tensors, self._shards)
            self._checked = guard.fingerprints

    def _find_patch(self) -> None:
        if not self._patch:
            return
        self._patch.clear()
        # As when the sink does not show its weights. The swap then copies everything, and meets any fault that lasts.
        with suppress(Exception):
            if self.has_weights():
                pairs = zip(self._buffers, self._sink.weights(), strict=True)
                self._patch.find([tensor for buffer, tensor in pairs if buffer.delivery == "shards"])

    def _write_shards(self, tensors: Sequence[torch.Tensor]) -> None:
        only = self._offer.only if self._offer else None
        # Inference mode, as an engine may have made its tensors in it.
        with torch.inference_mode():
            pairs = [
                pair
                for buffer, live, staged in zip(self._shards, tensors, self._memory, strict=True)
                for pair in zip(written(live, buffer, only), written(staged, buffer, only), strict=True)
            ]
        copy_all(pairs)

    def _hand_over_groups(self) -> None:
        for kept, views in self._groups:
            if self._lent is not None:
                copy_all([(self._lent[: len(kept)], kept)])
            self._sink.take(views.current())


@torch.inference_mode(False)
def host_memory(shape: Sequence[int], dtype: torch.dtype, is_used: bool) -> torch.Tensor:
    """Memory that is never written takes no pages, unless it is pinned."""
    return torch.empty(tuple(shape), dtype=dtype, device="cpu", pin_memory=is_used and torch.cuda.is_initialized())


def is_covered(buffer: Buffer, only: frozenset[str] | None) -> bool:
    return only is None or any(piece.name in only and all(piece.box) for piece in buffer.pieces)


def written(tensor: torch.Tensor, buffer: Buffer, only: frozenset[str] | None) -> Iterator[torch.Tensor]:
    """The parts of a buffer's tensor that an update of `only` writes."""
    if not is_covered(buffer, only):
        return
    if only is None or all(piece.name in only for piece in buffer.pieces):
        yield tensor
        return
    flat = tensor.view(-1)
    yield from (flat[padding.start : padding.stop] for padding in buffer.padding)
    for piece in buffer.pieces:
        if piece.name in only and all(piece.box):
            sizes = tuple(map(len, piece.box))
            strides = piece.strides or torch.empty(sizes, device="meta").stride()
            yield flat[piece.offset :].as_strided(sizes, strides)


@torch.inference_mode()
def copy_all(pairs: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> None:
    """Copies the second of each pair to the first, and returns when the bytes have landed."""
    if not pairs:
        return
    targets, sources = zip(*pairs, strict=True)
    gpus = {target.device.index for target in targets if target.is_cuda}
    torch._foreach_copy_(targets, sources, non_blocking=bool(gpus))
    for gpu in gpus:
        finish(gpu)
