"""Keeps tensors' memory from being freed while C++ has its addresses.

A reference to each storage is enough for `del`, `.data =` and `.to()`. But a storage can also give up its own memory,
as FSDP and offloading make it do. PyTorch has no hook for that, so those methods are wrapped, once in a process.
"""

import os
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import cache, cached_property, wraps
from typing import Any

import torch

from reshard._core import TensorSnapshot
from reshard._errors import InputError

MOVED = "was freed or given other memory"
WRITTEN = "was written in place"

_lock = threading.RLock()
_open: set[weakref.ref["Guard"]] = set()
os.register_at_fork(after_in_child=_lock._at_fork_reinit)  # type: ignore[attr-defined]
os.register_at_fork(after_in_child=_open.clear)


class Guard:
    """Until it is closed or dropped, the memory that `tensors` have now stays where it is."""

    def __init__(self, tensors: Iterable[torch.Tensor], *, counts_writes: bool = False) -> None:
        _wrap_storages()
        self.tensors = list(tensors)
        self._retained: list[torch.Tensor] = []
        with _lock, torch._C.DisableTorchFunction():
            self._snapshot = TensorSnapshot(self.tensors, torch.Tensor, counts_writes)
            _open.add(weakref.ref(self, _open.discard))
        self.fingerprints = self._snapshot.fingerprints

    def first_change(self) -> tuple[int, str] | None:
        """The place of a tensor that has changed since, and what has happened to it."""
        with _lock, torch._C.DisableTorchFunction():
            change = self._snapshot.first_change()
        return change and (change[0], MOVED if change[1] else WRITTEN)

    def covers(self, storage: torch.UntypedStorage) -> bool:
        return id(storage) in self._storage_ids

    def close(self) -> None:
        """A traceback may keep it for long, and that must not keep the memory."""
        with _lock:
            _open.discard(weakref.ref(self))
            self.tensors, self._retained, self._storage_ids = [], [], set()
            self._snapshot = TensorSnapshot([], torch.Tensor, False)

    @cached_property
    def _storage_ids(self) -> set[int]:
        return set(map(id, self._snapshot.storages))


@cache
def _wrap_storages() -> None:
    for name in "resize_", "_share_fd_cpu_", "_share_filename_cpu_":
        setattr(torch.UntypedStorage, name, _retaining(getattr(torch.UntypedStorage, name)))


def _retaining(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def wrapper(storage: torch.UntypedStorage, *args: Any, **kwargs: Any) -> Any:
        with _lock:
            if guards := [guard for ref in list(_open) if (guard := ref()) and guard.covers(storage)]:
                _retain(storage, guards)
            return method(storage, *args, **kwargs)

    return wrapper


def _retain(storage: torch.UntypedStorage, guards: Sequence[Guard]) -> None:
    """Gives the memory a second owner, with no copy. Shared memory is never moved or resized."""
    if not storage.nbytes() or (storage.device.type == "cpu" and storage.is_shared()):
        return
    try:
        owner = torch._lazy_clone(torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage))
    except RuntimeError as error:  # As for pinned memory.
        raise InputError(
            "an update is using this tensor's memory, so it cannot be freed yet; on a trainer, call wait_released() "
            "first, and on an engine, let receive() return"
        ) from error
    for guard in guards:
        guard._retained.append(owner)
