import sys
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, wait
from functools import partial
from queue import Empty, SimpleQueue

import torch

from reshard._endpoints import Group, Sink
from reshard._errors import InputError, SystemError
from reshard._layout import Buffer, Offer
from reshard._options import Options
from reshard._report import Report
from reshard._transfer.receiver import Receiver
from reshard._transfer.result_slot import ResultSlot
from reshard._transfer.whole_tensors import ARRIVE_TOGETHER, CASTABLE, whole_tensors
from reshard._utils.cuda import finish, gpu_among
from reshard._utils.deadline import POLL_SECONDS, Deadline, in_background


class GroupQueue:
    """Where the thread of one update hands groups to the loop that takes them."""

    def __init__(self) -> None:
        self.groups: SimpleQueue[Group | None] = SimpleQueue()
        self.wants_more: SimpleQueue[bool] = SimpleQueue()
        self.receiving: threading.Thread | None = None


class QueueSink(Sink):
    def __init__(self, dtype: torch.dtype | None, together: Sequence[Sequence[str]], timeout: float) -> None:
        self._dtype = dtype
        self._together = together
        self._timeout = timeout
        self._current = GroupQueue()
        self.taker = threading.current_thread()
        self.offered: GroupQueue | None = None  # Until an update claims it.
        self.is_closed = False
        self.result_slot: ResultSlot  # The receiver's.

    def describe(self, offer: Offer) -> Sequence[Buffer]:
        return whole_tensors(offer, self._dtype, self._together)

    def begin(self, version: int) -> Sequence[torch.Tensor]:
        if threading.current_thread() is self._current.receiving:  # Another replica has failed, and it starts again.
            return ()
        if not self.offered and threading.current_thread() is self.taker:
            raise InputError("one thread cannot both wait in send() and take the groups; use send(blocking=False)")
        Deadline(self._timeout).until(lambda: self.offered or self.is_closed)
        if self.is_closed:
            raise SystemError("the receiver is closed")
        if not (queue := self.offered):
            raise SystemError(f"nothing began to take the groups of receive() within {self._timeout:g} s")
        # The loop must learn this update's outcome, before the next update takes its place.
        self.result_slot.await_collection()
        self._current, self.offered = queue, None
        return ()

    def take(self, group: Group) -> None:
        self._current.groups.put(group)
        try:
            wants_more = self._current.wants_more.get(timeout=self._timeout)
        except Empty:
            raise SystemError(f"the engine held a group for more than {self._timeout:g} s") from None
        if not wants_more:
            self._current.wants_more.put(False)  # In case it starts again.
            raise SystemError("the engine left the loop over receive() before its end")


class TensorReceiver:
    """One rank of an engine replica that takes every tensor whole, as from a checkpoint:

        for group in receiver.receive():
            model.load_weights(group)

    With a `dtype`, fp32, bf16 and fp16 matrices are cast to it before they travel. Modules that are named in one entry
    of `together`, and have one parent, arrive in one group. Groups are on the host, unless the options name a `device`.
    With `exactly_once` the replica takes no part in fan-out, so an update never yields a group twice.
    The rest is as for Receiver.
    """

    def __init__(
        self,
        address: str,
        *,
        rank: int = 0,
        world_size: int = 1,
        replica: int = 0,
        dtype: torch.dtype | None = None,
        together: Sequence[Sequence[str]] = ARRIVE_TOGETHER,
        exactly_once: bool = False,
        options: Options | None = None,
    ) -> None:
        if dtype is not None and dtype not in CASTABLE:
            raise InputError(f"dtype must be torch.float32, torch.bfloat16 or torch.float16, not {dtype!r}")
        if any(isinstance(modules, str) for modules in together):
            raise InputError(f"together must be a list of lists of module names, not {together!r}")
        self._sink = QueueSink(dtype, together, (options or Options()).timeout)
        self._receiver = Receiver(
            self._sink, address, rank=rank, world_size=world_size, replica=replica, options=options
        )
        self._sink.result_slot = self._receiver._callbacks.result_slot
        self._receiver._callbacks.allows_fan_out = not exactly_once
        self._loop: tuple[GroupQueue, Future[Report]] | None = None
        self._report: Report | None = None

    @property
    def report(self) -> Report | None:
        """The report of the last update, if it succeeded."""
        return self._report

    @property
    def version(self) -> int | None:
        """The version of the last update. It is None before the first, and after one that failed part-way."""
        return self._receiver.version

    def connect(self) -> None:
        self._receiver.connect()

    def receive(self) -> Iterator[Group]:
        """Yields the groups of the trainer's next update. Each is valid until the next is asked for.

        The loop ends when every rank has taken all of them. Leaving it early fails the update on every rank.
        With `fan_out`, the groups begin again from the first if another replica fails, as no digest has confirmed
        them. The ranks may then differ in how many they have been given.
        """
        self._receiver._lifetime.check()
        # An earlier loop may have been left without being closed: a traceback can keep its generator alive.
        if self._loop:
            self._leave(*self._loop)
        self._report = None
        self._sink.taker = threading.current_thread()
        self._sink.offered = queue = GroupQueue()

        def receive() -> Report:
            queue.receiving = threading.current_thread()
            with self._receiver._lifetime.call(partial(queue.wants_more.put, False)):
                return self._receiver._receive()

        update = in_background(receive, daemon=True)
        update.add_done_callback(lambda _: queue.groups.put(None))
        self._loop = queue, update
        try:
            for group in iter(queue.groups.get, None):
                yield group
                finish(gpu_among([group.flat]))  # The update may be on another stream than the loop's reads.
                queue.wants_more.put(True)
            self._report = update.result()
            torch.clear_autocast_cache()
        except GeneratorExit:
            raise
        except BaseException:  # Such as from a signal handler.
            queue.wants_more.put(False)
            while not wait([update], POLL_SECONDS).done:
                self._receiver._interrupt()
            raise
        finally:
            self._leave(queue, update)

    def close(self) -> None:
        self._sink.is_closed = True
        if self._loop:
            self._loop[0].wants_more.put(False)
        self._receiver.close()

    def __enter__(self) -> "TensorReceiver":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _leave(self, queue: GroupQueue, update: Future[Report]) -> None:
        if self._sink.offered is queue:
            self._sink.offered = None
        # The update's thread does not run in a forked process, nor once the interpreter is shutting down.
        if not (sys.is_finalizing() or self._receiver._lifetime.is_inherited):
            queue.wants_more.put(False)
            wait([update])
