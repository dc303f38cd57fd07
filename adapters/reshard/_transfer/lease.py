"""The trainer's side of the weights: what a rank has described, and its tensors while an update reads them."""

import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress

import torch

from reshard._core import Addresses
from reshard._endpoints import Source
from reshard._errors import InputError
from reshard._layout import Buffer
from reshard._trainers.selection import Selection
from reshard._transfer.memory.exporter import TensorExporter, check_count, flaw_of
from reshard._transfer.memory.guard import Guard
from reshard._transfer.memory.writes import WriteWatch, watch_optimizers
from reshard._utils.cuda import GpuChoice, finish, gpu_among, is_asleep

# Running statistics and the like are far smaller. What is larger is a weight.
MOST_COPIED_BYTES = 1 << 20


class TrainerRank:
    """A source, as the links to all replicas share it."""

    def __init__(self, source: Source, rank: int, world_size: int, choice: GpuChoice, selection: Selection) -> None:
        self.source, self.selection = source, selection
        self.gpu: int | None = None
        self.overlaps_training = False  # The trainer goes on during this update, and may run collectives.
        self._choice = choice
        self.rank = rank
        self.world_size = world_size
        self.aliases: Mapping[str, str] = {}
        self.lock = threading.Lock()
        self.buffers: Sequence[Buffer] | None = None
        self.exporter = TensorExporter([], [])
        watch_optimizers()

    def find_gpu(self, acquired: Sequence[torch.Tensor] = ()) -> None:
        """It is called on the trainer's thread. The GPU stays as it is once the rank has been described."""
        if self.buffers is None:
            own = self.source.gpu_index
            self.gpu = self._choice.or_else(lambda: gpu_among(acquired) if (gpu := own()) is None else gpu)

    def describe(self, engine_config: str | None) -> Sequence[Buffer]:
        with self.lock:
            if self.buffers is None:
                self.source.set_engine_config(engine_config)
                buffers = list(self.source.describe())
                self.aliases = dict(self.source.aliases())
                self.exporter = TensorExporter(buffers, range(len(buffers)), self.gpu)
                self.buffers = buffers
            return self.buffers


class WeightLease:
    """The trainer's tensors for one update. They are acquired at once, and released when all who hold it are done."""

    def __init__(self, trainer: TrainerRank, version: int) -> None:
        self._trainer, self.version = trainer, version
        self._holders = 1  # Whoever makes it.
        self._addresses: Addresses | None = None
        self._lent: Guard | None = None
        self._is_acquired = False
        self._watch: WriteWatch | None = None
        self._failure: Exception | None = None
        self.released = threading.Event()
        tensors: Sequence[torch.Tensor] = ()
        try:
            tensors = trainer.source.acquire(version)
            self._is_acquired = True
            guarded = self._with_copied_state(tensors) if trainer.overlaps_training else tensors
            self._guard = Guard(guarded, counts_writes=True)
            self._watch = WriteWatch(self._guard, *trainer.source.parameter_views())
        except Exception as error:
            # It is raised from within the update, where the other ranks hear of it.
            self._failure = error
        trainer.find_gpu(tensors if isinstance(tensors, Sequence) else ())
        if self._watch:
            with suppress(Exception):  # `addresses` meets it again.
                self._export_and_sample(self._watch)

    def addresses(self) -> Addresses:
        """Raises if the weights have changed already, so that the engine is left as it is."""
        if self._failure:
            raise self._failure
        trainer = self._trainer
        with trainer.lock:
            is_late, lent = self._lent is None, self._with_computed()
        if is_late and lent is not self._guard:  # The update has already taken its place in the stream.
            finish(trainer.gpu)
        check_count(lent.tensors, trainer.buffers or ())
        if self._addresses is None or trainer.overlaps_training:
            self.confirm()
        with trainer.lock:
            self._addresses = self._addresses or trainer.exporter.lend(lent)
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

    def release(self) -> None:
        with self._trainer.lock:
            self._holders -= 1
            if self._holders > 0:
                return
        try:
            if self._watch:
                self._watch.close()
            if self._lent and self._lent is not self._guard:
                self._lent.close()
            if self._is_acquired:
                self._trainer.source.release()
        finally:
            self.released.set()

    def _with_computed(self) -> Guard:
        if self._lent is None:
            computed = self._trainer.source.computed(self._guard.tensors)
            self._lent = Guard([*self._guard.tensors, *computed]) if computed else self._guard
        return self._lent

    def _with_copied_state(self, acquired: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        tensors = list(acquired)
        for place in self._trainer.source.state_indices():
            tensor = tensors[place]
            is_small = tensor.nbytes <= MOST_COPIED_BYTES
            if is_small and not flaw_of(tensor, _buffer_like(tensor)) and not is_asleep(tensor):
                tensors[place] = tensor.detach().clone()
        return tensors

    def _export_and_sample(self, watch: WriteWatch) -> None:
        """Finds the addresses and takes the samples now, before the trainer can go on."""
        trainer, guard = self._trainer, self._guard
        if trainer.buffers is not None:
            addresses = self._addresses = trainer.exporter.lend(self._with_computed())
        elif trainer.gpu is None:
            addresses = TensorExporter(list(map(_buffer_like, guard.tensors)), range(len(guard.tensors))).lend(guard)
        if trainer.gpu is None:
            watch.sample(addresses)


def _buffer_like(tensor: torch.Tensor) -> Buffer:
    return Buffer("", tensor.dtype, tuple(tensor.shape), ())
