"""Tells whether a trainer's weights change while an update reads them.

No one sign shows every write. PyTorch counts those in place, but not those of fused optimizers, of foreach optimizers
on DTensors, or through `.data`. So optimizers' steps are watched too, and on the host a few bytes of each tensor.
"""

import sys
import threading
import traceback
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from types import FrameType
from typing import NamedTuple

import torch
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from reshard._core import Addresses, write_counts
from reshard._errors import InputError
from reshard._layout import Buffer
from reshard._transfer.memory.exporter import differences
from reshard._transfer.memory.guard import WRITTEN, Guard
from reshard._utils.deadline import Deadline

# For a step that has begun to reach its call of wait_released(). Only an update that then fails waits so long.
STEP_SECONDS = 5.0

_open: set[weakref.ref["WriteWatch"]] = set()
_waiting: set[int] = set()  # Threads.


@contextmanager
def awaiting_release() -> Iterator[None]:
    """A step that waits so, in a hook before it or in its own code, is taken to write only afterwards."""
    _waiting.add(thread := threading.get_ident())
    try:
        yield
    finally:
        _waiting.discard(thread)


class Step(NamedTuple):
    optimizer: Optimizer
    thread: int
    frame: FrameType | None  # PyTorch's wrapper, which runs the hooks. A compiled step may have none.

    def may_have_written(self) -> bool:
        Deadline(STEP_SECONDS).until(lambda: self._is_waiting() or self._has_run())
        return not self._is_waiting()

    def _is_waiting(self) -> bool:
        return self.thread in _waiting and not self._has_run()

    def _has_run(self) -> bool:
        innermost = sys._current_frames().get(self.thread)
        return not self.frame or self.frame not in _step_frames(innermost) or "out" in self.frame.f_locals


class WriteWatch:
    def __init__(self, guard: Guard, names: Sequence[str], views: list[torch.Tensor]) -> None:
        """`views`, which have `names`, show the same memory as the guard's tensors but count their own writes."""
        self._guard = guard
        self._names = names
        self._views = views
        self._counts = _counts_of(views)
        self._sampled: tuple[Addresses, bytes] | None = None
        self._steps: list[Step] = []
        _open.add(weakref.ref(self, _open.discard))
        for step in _steps_on_other_threads():
            self._note_step(step)

    def sample(self, addresses: Addresses) -> None:
        """Samples the guard's tensors, which must be on the host, with no work queued that writes them."""
        self._sampled = addresses, addresses.samples()

    def check(self, buffers: Sequence[Buffer]) -> None:
        if cause := next(self._changes(buffers), None):
            raise InputError(
                f"{cause} while the weights were being sent, so they may be a mixture of two versions. Let send() or "
                "wait_released() return before they change, and send again"
            )

    def close(self) -> None:
        _open.discard(weakref.ref(self))
        self._views, self._sampled, self._steps = [], None, []
        self._guard.close()

    def _changes(self, buffers: Sequence[Buffer]) -> Iterator[str]:
        for step in filter(Step.may_have_written, self._steps):
            yield f"the optimizer {type(step.optimizer).__name__} took a step"
        if change := self._guard.first_change():
            yield f"{buffers[change[0]].name} {change[1]}"
        for index in differences(self._counts, _counts_of(self._views)):
            yield f"{self._names[index]} {WRITTEN}"
        if self._sampled:
            addresses, samples = self._sampled
            for index in differences(samples, addresses.samples()):
                yield f"{buffers[index].name} {WRITTEN}"

    def _note_step(self, step: Step) -> None:
        """That of another model, such as a critic, does no harm."""
        # Megatron's optimizer holds masters, which it copies to the weights after its step.
        masters = {id(getattr(tensor, "main_param", None)) for tensor in self._guard.tensors}
        for parameter in (parameter for group in step.optimizer.param_groups for parameter in group["params"]):
            local = getattr(parameter, "_local_tensor", parameter)
            if id(parameter) in masters or (
                local.layout == torch.strided and self._guard.covers(local.untyped_storage())
            ):
                self._steps.append(step)
                return


@cache
def watch_optimizers() -> None:
    """The hook stays for good, since to remove it would break a step that another thread is beginning."""

    @torch._disable_dynamo
    def note_step(optimizer: Optimizer) -> None:
        step = Step(optimizer, threading.get_ident(), next(_step_frames(sys._getframe()), None))
        for ref in list(_open):
            if watch := ref():
                watch._note_step(step)

    register_optimizer_step_pre_hook(lambda optimizer, args, kwargs: note_step(optimizer) if _open else None)


def _steps_on_other_threads() -> Iterator[Step]:
    """These have passed the hook already. This thread's own step may well be what sends, from a hook of its own."""
    for thread, innermost in sys._current_frames().items():
        if thread != threading.get_ident():
            for frame in _step_frames(innermost):
                if isinstance(optimizer := frame.f_locals.get("self"), Optimizer):
                    yield Step(optimizer, thread, frame)


def _step_frames(innermost: FrameType | None) -> Iterator[FrameType]:
    code = Optimizer.profile_hook_step(print).__code__
    return (frame for frame, _ in (traceback.walk_stack(innermost) if innermost else ()) if frame.f_code is code)


def _counts_of(tensors: list[torch.Tensor]) -> bytes:
    with torch._C.DisableTorchFunction():
        return write_counts(tensors)
