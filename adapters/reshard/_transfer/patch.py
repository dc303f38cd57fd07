"""Lets a swap write only what differs. It is api/patch.h, for tensors."""

from collections.abc import Sequence
from contextlib import suppress

import torch

from reshard import _core
from reshard._errors import InputError
from reshard._layout import Buffer
from reshard._transfer.memory.exporter import TensorExporter
from reshard._transfer.memory.guard import Guard
from reshard._utils.cuda import stream_handle


class Patch:
    def __init__(self, buffers: Sequence[Buffer], staged: Sequence[torch.Tensor], gpu: int | None) -> None:
        self._buffers = buffers
        self._staged = staged  # C++ has only their addresses.
        self._gpu = gpu
        self._core = _core.Patch(TensorExporter(buffers, range(len(buffers))).lend(Guard(staged)), gpu)
        self._exporter = TensorExporter(buffers, range(len(buffers)), gpu)
        self._live: _core.Addresses | None = None
        self._compared: list[torch.Tensor] = []
        self._counts = b""  # Of the writes to those.

    def find(self, weights: Sequence[torch.Tensor | None]) -> None:
        shown = {place: tensor for place, tensor in enumerate(weights) if tensor is not None}
        exporter = (
            self._exporter if len(shown) == len(weights) else TensorExporter(self._buffers, list(shown), self._gpu)
        )
        with Guard(shown.values()) as guard:
            self._compared, self._counts = guard.tensors, _core.write_counts(guard.tensors)
            self._core.find(exporter.lend(guard))

    def clear(self) -> None:
        self._compared, self._counts = [], b""
        self._core.clear()

    def accepts(self, guard: Guard) -> bool:
        """Takes note of where the engine wants the update, without writing."""
        compared, self._compared, self._live = self._compared, [], None
        if _core.write_counts(compared) == self._counts:
            with suppress(InputError):
                self._live = self._exporter.lend(guard)
        return self._live is not None

    def apply(self) -> bool:
        """Whether that has made the accepted tensors equal to what is staged."""
        return self._live is not None and self._core.apply(self._live, stream_handle(self._gpu))
