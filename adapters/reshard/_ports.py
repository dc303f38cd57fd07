"""What C++ calls during an update, for each source and sink. adapters/bindings/endpoints.h is the other half."""

import threading
from collections.abc import Callable, Mapping, Sequence

import torch

from reshard._core import Addresses
from reshard._damage import Damage
from reshard._endpoints import Aftermath, Sink, Source
from reshard._errors import InputError
from reshard._group_views import GroupViews
from reshard._layout import Buffer, Offer
from reshard._lender import Lender
from reshard._mailbox import Mailbox
from reshard._report import Audit


class TrainerRank:
    """A source, as the links to all replicas share it."""

    def __init__(self, source: Source, rank: int, world_size: int) -> None:
        self.source = source
        self.rank = rank
        self.world_size = world_size
        self.aliases: Mapping[str, str] = {}
        self.lock = threading.Lock()
        self._buffers: Sequence[Buffer] | None = None
        self.lender = Lender([], [])

    def describe(self, engine_config: str | None) -> Sequence[Buffer]:
        with self.lock:
            if self._buffers is None:
                self.source._meet_engine(engine_config)
                buffers = list(self.source.describe())
                self.aliases = dict(self.source.aliases())
                self.lender = Lender(buffers, range(len(buffers)))
                self._buffers = buffers
            return self._buffers


class Loan:
    """The trainer's tensors for one update. They are acquired at once, and released when all who hold it are done."""

    def __init__(self, trainer: TrainerRank, version: int) -> None:
        self._trainer = trainer
        self._holders = 0
        self._addresses: Addresses | None = None
        self._tensors: Sequence[torch.Tensor] = ()
        self._failure: Exception | None = None
        self.released = threading.Event()
        try:
            self._tensors = trainer.source.acquire(version)
        except Exception as error:
            # It is raised from within the update, where the other ranks hear of it.
            self._failure = error

    def addresses(self) -> Addresses:
        if self._failure:
            raise self._failure
        with self._trainer.lock:
            self._addresses = self._addresses or self._trainer.lender.lend(self._tensors)
            return self._addresses

    def hold(self) -> None:
        with self._trainer.lock:
            self._holders += 1

    def give_back(self) -> None:
        with self._trainer.lock:
            self._holders -= 1
            if self._holders > 0:
                return
        self._tensors = ()
        try:
            if not self._failure:
                self._trainer.source.release()
        finally:
            self.released.set()


class SourcePort:
    """One holder's part of a loan."""

    def __init__(self, loan: Loan) -> None:
        loan.hold()
        self._loan = loan
        self._released = False

    def lend(self, version: int) -> Addresses:
        return self._loan.addresses()

    def release(self) -> None:
        if not self._released:
            self._released = True
            self._loan.give_back()


class SinkPort:
    def __init__(self, sink: Sink, rank: int, world_size: int, timeout: float) -> None:
        self.sink = sink
        self.rank = rank
        self.world_size = world_size
        self.version: int | None = None
        self.mailbox = Mailbox(timeout)
        self.damage = Damage()
        self.audit: Callable[[int], Audit] | None = None  # From the link that has updated it, while that is connected.
        self._buffers: Sequence[Buffer] = ()
        self._lender = Lender([], [])
        self._tensors: Sequence[torch.Tensor] = ()
        self._groups: dict[int, GroupViews] = {}
        self._group_memory: torch.Tensor | None = None  # Kept alive for the connection.

    def describe(self, offer: Offer) -> Sequence[Buffer]:
        self._buffers = buffers = list(self.sink.describe(offer))
        self._lender = Lender(buffers, [place for place, buffer in enumerate(buffers) if buffer.delivery == "shards"])
        self._groups = {}
        self.damage.expect(buffers, offer)
        return buffers

    def disconnect(self) -> None:
        self._groups, self._group_memory, self.audit = {}, None, None

    def has_weights(self) -> bool:
        return self.damage.will_be_mended and self.sink.has_weights()

    def show(self) -> tuple[Addresses, Sequence[torch.Tensor]]:
        """For an audit: where the weights are, and the tensors that keep them there."""
        weights = self.sink.weights()
        if len(weights) != len(self._buffers):
            raise InputError(f"weights() gave {len(weights)} entries for {len(self._buffers)} buffers")
        shown = {place: tensor for place, tensor in enumerate(weights) if tensor is not None}
        tensors = list(shown.values())
        return Lender(self._buffers, list(shown)).lend(tensors), tensors

    def lend(self, version: int) -> Addresses:
        self.mailbox.await_permission()
        self._tensors = self.sink.begin(version)
        try:
            return self._lender.lend(self._tensors)
        except BaseException:
            self.abort("untouched")
            raise

    def lend_for_groups(self, size: int) -> Addresses | None:
        self._group_memory = memory = self.sink._group_memory(size)
        return (
            None
            if memory is None
            else Lender([Buffer("its memory for groups", torch.uint8, (size,), ())], [0]).lend([memory])
        )

    def knows(self, key: int) -> bool:
        return key in self._groups

    def learn(self, memory: torch.Tensor, places: Sequence[int], offsets: Sequence[int]) -> None:
        contents = [(buffer.name, buffer.dtype, buffer.shape) for buffer in (self._buffers[at] for at in places)]
        self._groups[places[0]] = GroupViews(memory, contents, offsets)

    def take(self, key: int) -> None:
        self.sink.take(self._groups[key].current())

    def commit(self, version: int) -> None:
        self._tensors = ()
        self.sink.commit(version)
        self.version = version
        self.damage.mend()

    def abort(self, aftermath: Aftermath) -> None:
        self._tensors = ()
        if aftermath == "incomplete":
            self.version = None
            self.damage.spoil()
        self.sink.abort(aftermath)
