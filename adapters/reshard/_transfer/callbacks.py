"""What C++ calls during an update, for each source and sink. adapters/bindings/endpoints.h is the other half."""

import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

import torch

from reshard._core import Addresses
from reshard._endpoints import Aftermath, Sink, Source
from reshard._errors import InputError, SystemError
from reshard._layout import Buffer, Offer
from reshard._report import Audit
from reshard._transfer.dirty import DirtyTensors
from reshard._transfer.memory.exporter import TensorExporter, check_count, check_tensors, check_unmoved, flaw_of
from reshard._transfer.memory.group_views import GroupViews
from reshard._transfer.memory.guard import Guard
from reshard._transfer.memory.writes import WriteWatch, watch_optimizers
from reshard._transfer.result_slot import ResultSlot
from reshard._transfer.staging import StagedSink
from reshard._utils.cuda import GpuChoice, finish, gpu_among, is_asleep

# Running statistics and the like are far smaller. What is larger is a weight.
MOST_COPIED_BYTES = 1 << 20


class TrainerRank:
    """A source, as the links to all replicas share it."""

    def __init__(self, source: Source, rank: int, world_size: int, choice: GpuChoice) -> None:
        self.source = source
        self.gpu: int | None = None
        self.trains_on = False  # During this update, and so may run collectives.
        self._choice = choice
        self.rank = rank
        self.world_size = world_size
        self.aliases: Mapping[str, str] = {}
        self.lock = threading.Lock()
        self.buffers: Sequence[Buffer] | None = None
        self.lender = TensorExporter([], [])
        watch_optimizers()

    def find_gpu(self, acquired: Sequence[torch.Tensor] = ()) -> None:
        """On the trainer's thread. It stays as it is once the rank has been described."""
        if self.buffers is None:
            own = self.source.gpu_index
            self.gpu = self._choice.or_else(lambda: gpu_among(acquired) if (gpu := own()) is None else gpu)

    def describe(self, engine_config: str | None) -> Sequence[Buffer]:
        with self.lock:
            if self.buffers is None:
                self.source.set_engine_config(engine_config)
                buffers = list(self.source.describe())
                self.aliases = dict(self.source.aliases())
                self.lender = TensorExporter(buffers, range(len(buffers)), self.gpu)
                self.buffers = buffers
            return self.buffers


class WeightLease:
    """The trainer's tensors for one update. They are acquired at once, and released when all who hold it are done."""

    def __init__(self, trainer: TrainerRank, version: int) -> None:
        self._trainer = trainer
        self._holders = 0
        self._addresses: Addresses | None = None
        self._is_acquired = False
        self._watch: WriteWatch | None = None
        self._failure: Exception | None = None
        self.released = threading.Event()
        tensors: Sequence[torch.Tensor] = ()
        try:
            tensors = trainer.source.acquire(version)
            self._is_acquired = True
            self._guard = Guard(self._with_copied_state(tensors) if trainer.trains_on else tensors, counts_writes=True)
            self._watch = WriteWatch(self._guard, *trainer.source.parameter_views())
        except Exception as error:
            # It is raised from within the update, where the other ranks hear of it.
            self._failure = error
        trainer.find_gpu(tensors if isinstance(tensors, Sequence) else ())
        if self._watch:
            with suppress(Exception):  # `addresses` meets it again.
                self._look(self._watch)

    def addresses(self) -> Addresses:
        """Raises if the weights have changed already, as the engine is then spared."""
        if self._failure:
            raise self._failure
        trainer = self._trainer
        check_count(self._guard.tensors, trainer.buffers or ())
        if self._addresses is None or trainer.trains_on:
            self.confirm()
        with trainer.lock:
            self._addresses = self._addresses or trainer.lender.lend(self._guard)
            return self._addresses

    def confirm(self) -> None:
        """Raises if the weights have changed since they were acquired, and then does so for every later replica."""
        assert self._watch
        try:
            self._watch.check(self._trainer.buffers or ())
            self._trainer.source.check_unchanged()
        except InputError as error:
            self._failure = error
        if self._failure:
            raise self._failure

    def hold(self) -> None:
        with self._trainer.lock:
            self._holders += 1

    def give_back(self) -> None:
        with self._trainer.lock:
            self._holders -= 1
            if self._holders > 0:
                return
        try:
            if self._watch:
                self._watch.close()
            if self._is_acquired:
                self._trainer.source.release()
        finally:
            self.released.set()

    def _with_copied_state(self, acquired: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        tensors = list(acquired)
        for place in self._trainer.source.state_indices():
            tensor = tensors[place]
            if tensor.nbytes <= MOST_COPIED_BYTES and not flaw_of(tensor, as_it_is(tensor)) and not is_asleep(tensor):
                tensors[place] = tensor.detach().clone()
        return tensors

    def _look(self, watch: WriteWatch) -> None:
        """Finds the addresses and takes the samples now, before the trainer can go on."""
        trainer, guard = self._trainer, self._guard
        if trainer.buffers is not None:
            addresses = self._addresses = trainer.lender.lend(guard)
        elif trainer.gpu is None:
            addresses = TensorExporter(list(map(as_it_is, guard.tensors)), range(len(guard.tensors))).lend(guard)
        if trainer.gpu is None:
            watch.sample(addresses)


def as_it_is(tensor: torch.Tensor) -> Buffer:
    return Buffer("", tensor.dtype, tuple(tensor.shape), ())


class SourceCallbacks:
    """One holder's part of a loan."""

    def __init__(self, lease: WeightLease) -> None:
        lease.hold()
        self._lease = lease
        self._released = False
        self.objection: str | None = None  # To be raised from within the update.

    def lend(self, version: int) -> Addresses:
        if self.objection:
            raise InputError(self.objection)
        return self._lease.addresses()

    def confirm(self) -> None:
        self._lease.confirm()

    def release(self) -> None:
        if not self._released:
            self._released = True
            self._lease.give_back()


class SinkCallbacks:
    def __init__(self, sink: Sink, rank: int, world_size: int, timeout: float, choice: GpuChoice) -> None:
        self.sink = sink
        self.gpu: int | None = None  # Once it is described.
        self._choice = choice
        self.rank = rank
        self.world_size = world_size
        self.version: int | None = None
        self._earlier: int | None = None  # The version, while an update is under way.
        self.result_slot = ResultSlot(timeout)
        self.damage = DirtyTensors()
        self.stays_apart = False  # From convoys, in which an update may begin twice.
        self.audit: Callable[[int], Audit] | None = None  # From the link that has updated it, while that is connected.
        self._buffers: Sequence[Buffer] = ()
        self._lender = TensorExporter([], [])
        self.keeps_groups = True  # If not, their GPU memory is freed after each update, and a view would hold it.
        self._shards: Sequence[Buffer] = ()
        self._guard = Guard(())  # Of the tensors that an update is writing.
        self._groups: dict[int, GroupViews] = {}
        self._group_memory: torch.Tensor | None = None  # Kept alive for the connection.

    def describe(self, offer: Offer) -> Sequence[Buffer]:
        self._buffers = buffers = list(self.sink.describe(offer))
        self.gpu = self._choice.or_else(self.sink.gpu_index)
        shards = [place for place, buffer in enumerate(buffers) if buffer.delivery == "shards"]
        self._shards = [buffers[place] for place in shards]
        self._lender = TensorExporter(buffers, shards, self.gpu)
        self._groups = {}
        self.damage.expect(buffers, offer)
        return buffers

    def disconnect(self) -> None:
        self._groups, self._group_memory, self.audit = {}, None, None

    def finish_work(self) -> None:
        finish(self.gpu if self._buffers else self._choice.or_else(self.sink.gpu_index))

    @property
    def is_staged(self) -> bool:
        return isinstance(self.sink, StagedSink)

    def expect_deltas(self, delta: bool) -> None:
        if isinstance(self.sink, StagedSink):
            self.sink.expect_deltas(delta)

    def has_weights(self) -> bool:
        # An update that fails while it is staged does the engine no damage.
        return (self.is_staged or self.damage.will_be_mended) and self.sink.has_weights()

    def lose_version(self) -> None:
        holder = self.sink if isinstance(self.sink, StagedSink) else self
        holder.version = None
        holder.damage.spoil_all()

    def show(self) -> tuple[Addresses, Guard]:
        """For an audit: where the weights are, and what keeps them there."""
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
        tensors = self.sink.begin(version)
        self._earlier, self.version = self.version, None
        try:
            self._guard = Guard(tensors)
            return self._lender.lend(self._guard)
        except BaseException:
            self.abort("untouched")
            raise

    def lend_for_groups(self, size: int) -> Addresses | None:
        self._group_memory = memory = self.sink.memory_for_groups(size)
        if memory is None:
            return None
        return TensorExporter([Buffer("its memory for groups", torch.uint8, (size,), ())], [0], self.gpu).lend(
            Guard([memory])
        )

    def knows(self, key: int) -> bool:
        return key in self._groups

    def learn(self, memory: torch.Tensor, places: Sequence[int], offsets: Sequence[int]) -> None:
        contents = [(buffer.name, buffer.dtype, buffer.shape) for buffer in (self._buffers[at] for at in places)]
        self._groups[places[0]] = GroupViews(memory, contents, offsets)

    def take(self, key: int) -> None:
        self.sink.take(self._groups[key].current())

    def commit(self, version: int) -> None:
        check_unmoved(self._guard, self._shards)
        self._let_go()
        self.sink.commit(version)
        self.finish_work()  # What it has queued must be done, and must not have failed, before any rank serves.
        self.version = version
        self.damage.mend()

    def abort(self, aftermath: Aftermath) -> None:
        self._let_go()
        self.version = self._earlier if aftermath == "untouched" else None
        if aftermath == "incomplete":
            self.damage.spoil()
        self.sink.abort(aftermath)

    def _let_go(self) -> None:
        self._guard.close()
        if self.gpu is not None and not self.keeps_groups:
            self._groups = {}
