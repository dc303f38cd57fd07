"""FSDP1 joins a unit's parameters into one flat parameter, and cuts that with no regard for rows."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from reshard._core import flat_range
from reshard._errors import InputError
from reshard._layout import Buffer, Piece, row_major
from reshard._torch.placements import check_local_shape, held_by, no_piece, pieces_of


class Unit:
    def __init__(self, handle: Any, prefixes: Mapping[torch.nn.Module, str]) -> None:
        self._handle = handle
        flat = handle.flat_param
        self.names = [prefixes[info.module] + info.param_name for info in flat._param_infos]
        self.aliases = {
            prefixes[info.module] + info.param_name: prefixes[info.prim_module] + info.prim_param_name
            for info in flat._shared_param_infos
        }
        self.managed = {(info.module, info.param_name) for info in (*flat._param_infos, *flat._shared_param_infos)}
        # With use_orig_params: where each parameter that is partly here is registered, and its offset in bytes.
        self._views = [
            (info.module._parameters, info.param_name, part.offset_in_shard * self._shard().element_size())
            for info, part in zip(flat._param_infos, flat._shard_param_infos, strict=True)
            if handle._use_orig_params and part.in_shard
        ]

    def shard(self) -> torch.Tensor:
        shard = self._shard()
        # FSDP takes up a parameter that was given new memory only at the next forward.
        base = shard.data_ptr()
        if self._views and self._handle.flat_param.data_ptr() == base:
            for parameters, name, offset in self._views:
                if name in parameters and parameters[name].data_ptr() != base + offset:
                    self._handle._writeback_orig_params()
                    break
        return shard

    def describe(self) -> Buffer:
        shard = self._shard()
        pieces = [piece for index in range(len(self.names)) for piece in self._pieces(index)]
        return Buffer(f"the flat parameter of {self.names[0]}", shard.dtype, tuple(shard.shape), pieces)

    def _shard(self) -> torch.Tensor:
        flat = self._handle.flat_param
        # From the first forward on, the parameter itself is at times the gathered one, even while an update runs.
        shard: torch.Tensor = getattr(flat, "_local_shard", flat.data)
        return shard

    def _pieces(self, index: int) -> Iterator[Piece]:
        flat = self._handle.flat_param
        name, local_shape, part = self.names[index], tuple(flat._shapes[index]), flat._shard_param_infos[index]
        if not flat._contiguities[index]:
            raise InputError(f"{name} was not contiguous when FSDP flattened it")
        shape, held = local_shape, [[range(size)] for size in local_shape]
        # Under tensor parallelism, what FSDP flattened was already a shard.
        if (spec := flat._param_extensions[index]) is not None:
            if not hasattr(spec, "placements") or (runs := held_by(spec, name)) is None:
                raise InputError(f"{name} was a {type(spec).__name__} when FSDP flattened it")
            check_local_shape(runs, local_shape, spec, name)
            shape, held = tuple(spec.shape), runs
        if not part.in_shard:
            yield no_piece(name, shape)
            return
        strides = row_major(local_shape)
        offset = part.offset_in_shard
        for box in flat_range(local_shape, part.intra_param_start_idx, part.intra_param_end_idx + 1):
            yield from pieces_of(name, shape, held, box, offset, strides)
            offset += math.prod(map(len, box))
