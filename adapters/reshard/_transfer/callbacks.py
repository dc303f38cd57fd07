"""What C++ calls during an update, for each source and sink. adapters/bindings/endpoints.h is the other half."""

from collections.abc import Callable, Mapping, Sequence, Set

import torch

from reshard._core import Addresses
from reshard._endpoints import Aftermath, Sink
from reshard._errors import InputError, SystemError, needs_whole_model
from reshard._layout import Buffer, Offer
from reshard._options import Options
from reshard._report import Audit
from reshard._transfer.lease import WeightLease
from reshard._transfer.memory.exporter import TensorExporter, check_tensors, check_unmoved
from reshard._transfer.memory.group_views import GroupViews
from reshard._transfer.memory.guard import Guard
from reshard._transfer.result_slot import ResultSlot
from reshard._transfer.staging import StagedSink
from reshard._transfer.weight_record import WeightRecord
from reshard._utils.cuda import GpuChoice, finish, gpu_among


class SourceCallbacks:
    """One holder's part of a lease."""

    def __init__(self, lease: WeightLease) -> None:
        lease.hold()
        self._lease = lease
        self._released = False
        self.refusal: str | None = None  # To be raised from within the update.

    def lend(self, version: int) -> Addresses:
        if self.refusal:
            raise InputError(self.refusal)
        return self._lease.addresses()

    def confirm(self) -> None:
        self._lease.confirm()

    def release(self) -> None:
        if not self._released:
            self._released = True
            self._lease.release()


class SinkCallbacks:
    """One rank of an engine replica. It outlasts connections."""

    def __init__(self, sink: Sink, rank: int, world_size: int, replica: int, options: Options, staged: bool) -> None:
        self.rank, self.world_size, self.replica, self.options = rank, world_size, replica, options
        self.rank_name = ""  # Its connection sets it, for the errors of C++.
        choice = GpuChoice(options.device)
        self.staged = StagedSink(sink, choice) if staged else None
        self.sink = sink
        self._destination = self.staged or sink  # What updates write.
        # A staged update stays off the GPU, where the engine's own kernels and collectives are running.
        self._choice = GpuChoice("cpu") if staged else choice
        self.gpu: int | None = None  # Once it is described.
        self._written = WeightRecord()  # Of the destination.
        self.record = self.staged.record if self.staged else self._written  # Of the engine's weights.
        self.left: Set[str] = frozenset()  # The parts of the model that updates leave unchanged.
        self._earlier: int | None = None  # The version, while an update is under way.
        self.result_slot = ResultSlot(options.timeout)
        self.allows_fan_out = True  # In which an update may begin twice.
        self.audit: Callable[[int], Audit] | None = None  # While it is connected.
        self._buffers: Sequence[Buffer] = ()
        self._shards: Sequence[Buffer] = ()
        self._exporter = TensorExporter([], [])
        self._guard = Guard(())  # Of the tensors that an update is writing.
        self._groups: dict[int, GroupViews] = {}
        self._keeps_groups = True  # If not, their GPU memory is freed after each update, and a view would hold it.
        self._group_memory: torch.Tensor | None = None  # Kept alive for the connection.

    def describe(self, offer: Offer) -> Sequence[Buffer]:
        self._buffers = buffers = list(self._destination.describe(offer))
        self.gpu = self._choice.or_else(self.sink.gpu_index)
        shards = [place for place, buffer in enumerate(buffers) if buffer.delivery == "shards"]
        self._shards = [buffers[place] for place in shards]
        self._exporter = TensorExporter(buffers, shards, self.gpu)
        self._groups = {}
        self.left = self.sink.left_unchanged()
        self._written.expect(buffers, offer, self.left)
        return buffers

    def connect(self, options: Options, audit: Callable[[int], Audit]) -> None:
        self.audit, self._keeps_groups = audit, bool(options.keep_device_memory)
        if self.staged:
            self.staged.expect_deltas(options.delta)

    def disconnect(self) -> None:
        self._groups, self._group_memory, self.audit = {}, None, None

    def finish_work(self) -> None:
        finish(self.gpu if self._buffers else self._choice.or_else(self.sink.gpu_index))

    def has_weights(self) -> bool:
        return self.record.is_repairable and self.sink.has_weights()

    def show(self) -> tuple[Addresses, Guard]:
        """Returns, for an audit, where the weights are and what keeps them there."""
        weights = self.sink.weights()
        if len(weights) != len(self._buffers):
            raise InputError(f"weights() gave {len(weights)} entries for {len(self._buffers)} buffers")
        shown = {place: tensor for place, tensor in enumerate(weights) if tensor is not None}
        tensors = list(shown.values())
        if self.gpu is None and gpu_among(tensors) is not None:  # As under a staged receiver.
            check_tensors(tensors, [self._buffers[place] for place in shown])
            tensors = [tensor.detach().cpu() for tensor in tensors]
        guard = Guard(tensors)
        return TensorExporter(self._buffers, list(shown), self.gpu).lend(guard), guard

    def audit_derived(self) -> Mapping[str, int]:
        try:
            return self.sink.audit_derived()
        except SystemError as error:
            raise SystemError(f"engine rank {self.rank}: {error}") from None

    def lend(self, version: int) -> Addresses:
        self.result_slot.await_permission()
        if self.left and not self.has_weights():
            raise needs_whole_model("it", self.left)
        tensors = self._destination.begin(version)
        self._earlier, self._written.version = self._written.version, None
        try:
            self._guard = Guard(tensors)
            return self._exporter.lend(self._guard)
        except BaseException:
            self.abort("untouched")
            raise

    def lend_for_groups(self, size: int) -> Addresses | None:
        self._group_memory = memory = self._destination.memory_for_groups(size)
        if memory is None:
            return None
        buffer = Buffer("its memory for groups", torch.uint8, (size,), ())
        return TensorExporter([buffer], [0], self.gpu).lend(Guard([memory]))

    def knows(self, key: int) -> bool:
        return key in self._groups

    def learn(self, memory: torch.Tensor, places: Sequence[int], offsets: Sequence[int]) -> None:
        contents = [(buffer.name, buffer.dtype, buffer.shape) for buffer in (self._buffers[at] for at in places)]
        self._groups[places[0]] = GroupViews(memory, contents, offsets)

    def take(self, key: int) -> None:
        self._destination.take(self._groups[key].current())

    def commit(self, version: int) -> None:
        check_unmoved(self._guard, self._shards)
        self._release_memory()
        self._destination.commit(version)
        self.finish_work()  # What it has queued must be done, and must not have failed, before any rank serves.
        self._written.commit(version)

    def abort(self, aftermath: Aftermath) -> None:
        self._release_memory()
        if aftermath == "untouched":
            self._written.version = self._earlier
        else:
            self._written.mark_incomplete()
        self._destination.abort(aftermath)

    def _release_memory(self) -> None:
        self._guard.close()
        if self.gpu is not None and not self._keeps_groups:
            self._groups = {}
