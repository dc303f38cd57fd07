"""FSDP1 joins a unit's parameters into one flat parameter, and cuts that with no regard for rows."""

from collections.abc import Iterator, Mapping, Sequence, Set
from typing import Any

import torch
from torch.distributed.fsdp import FlatParameter

from reshard._errors import InputError
from reshard._layout import Buffer, Piece, row_major
from reshard._trainers.torch.placements import local_shard, no_piece
from reshard._trainers.torch.slot import local_part, same_values

# Where FSDP keeps what it has cast or gathered.
COPIES = ("_mp_shard", "_full_param_padded", "_full_prec_full_param_padded")


def check_wrapped(prefixes: Mapping[torch.nn.Module, str], units: Sequence["Unit"], managed: Set[Any]) -> None:
    """Refuses modules with a parameter that a wrapper around them all has flattened, as only that has its values."""
    flats = {id(unit.flat) for unit in units}
    for module, prefix in prefixes.items():
        if "_is_fsdp_managed_module" not in vars(module):
            continue
        for key, tensor in (*module._parameters.items(), *vars(module).items()):
            if isinstance(tensor, torch.Tensor) and (module, key) not in managed and id(tensor) not in flats:
                is_view = isinstance(tensor._base, FlatParameter) and id(tensor._base) not in flats
                if is_view or getattr(tensor, "_fsdp_flattened", False):
                    raise InputError(
                        f"{prefix}{key} belongs to an FSDP wrapper around this module; give that wrapper instead"
                    )


class Unit:
    def __init__(self, handle: Any, prefixes: Mapping[torch.nn.Module, str]) -> None:
        self._handle = handle
        self.flat = flat = handle.flat_param
        if lost := [info for info in (*flat._param_infos, *flat._shared_param_infos) if info.module not in prefixes]:
            raise InputError(
                f"{lost[0].module_name} was replaced or removed after FSDP flattened it; wrap the model anew"
            )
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
        handle, shard = self._handle, self._shard()
        if handle._training_state.name == "SUMMON_FULL_PARAMS" and handle.uses_sharded_strategy:
            if handle.flat_param.data_ptr() == handle.flat_param._local_shard.data_ptr():
                raise InputError(
                    "summon_full_params(rank0_only=True) keeps rank 0's changes from the other ranks; send outside it"
                )
            # What is changed there reaches the shard only at the end of the context.
            return self._cut_from_gathered()
        if handle._skipped_use_sharded_views:
            if not same_values(self._cut_from_gathered(), shard):
                raise InputError(
                    f"the flat parameter of {self.names[0]} was changed while a forward pass had left it gathered, "
                    "which FSDP does not keep; change it within summon_full_params()"
                )
        elif self._views and handle.flat_param.data_ptr() == (base := shard.data_ptr()):
            # FSDP takes up a parameter that was given new memory only at the next forward.
            for parameters, name, offset in self._views:
                if name in parameters and parameters[name].data_ptr() != base + offset:
                    handle._writeback_orig_params()
                    handle._use_sharded_views()
                    break
        return shard

    def views(self) -> tuple[list[str], list[torch.Tensor]]:
        """The names and the objects through which the shard is written."""
        flat = self._handle.flat_param
        names = [f"the flat parameter of {self.names[0]}"] * 2
        tensors = [flat, getattr(flat, "_local_shard", flat)]
        return (names + self.names, tensors + flat._params) if self._handle._use_orig_params else (names, tensors)

    def trained_names(self) -> list[str]:
        originals = self.flat._params or [self.flat] * len(self.names)
        return [name for name, parameter in zip(self.names, originals, strict=True) if parameter.requires_grad]

    def describe(self) -> Buffer:
        shard = self._shard()
        pieces = [piece for index in range(len(self.names)) for piece in self._pieces(index)]
        return Buffer(f"the flat parameter of {self.names[0]}", shard.dtype, tuple(shard.shape), pieces)

    def _shard(self) -> torch.Tensor:
        """From the first forward on, the flat parameter is at times a copy, even while an update runs."""
        flat = self._handle.flat_param
        own: torch.Tensor = flat.data
        kept: torch.Tensor = getattr(flat, "_local_shard", own)
        if own.shape != kept.shape:
            return kept
        copies = (getattr(flat, name).untyped_storage() for name in COPIES if hasattr(flat, name))
        return kept if any(copy is own.untyped_storage() for copy in copies) else own

    def _cut_from_gathered(self) -> torch.Tensor:
        """A copy of this rank's part of the whole parameters that the modules have."""
        flat = self._handle.flat_param
        wholes = [local_part(getattr(info.module, info.param_name)).detach() for info in flat._param_infos]
        shard: torch.Tensor = flat._local_shard.to(wholes[0].dtype, copy=True)
        for name, whole, shape, part in zip(self.names, wholes, flat._shapes, flat._shard_param_infos, strict=True):
            if whole.shape != shape:
                raise InputError(f"{name} has the shape {list(whole.shape)}, but FSDP flattened it as {list(shape)}")
            if part.in_shard:
                own = whole.reshape(-1)[part.intra_param_start_idx : part.intra_param_end_idx + 1]
                shard.narrow(0, part.offset_in_shard, part.numel_in_shard).copy_(own)
        return shard

    def _pieces(self, index: int) -> Iterator[Piece]:
        flat = self._handle.flat_param
        name, local_shape, part = self.names[index], tuple(flat._shapes[index]), flat._shard_param_infos[index]
        if not flat._contiguities[index]:
            raise InputError(f"{name} was not contiguous when FSDP flattened it")
        # Under tensor parallelism, what FSDP flattened was already a shard.
        spec = flat._param_extensions[index]
        if (spec and not hasattr(spec, "placements")) or (shard := local_shard(name, spec, local_shape)) is None:
            raise InputError(f"{name} was a {type(spec).__name__} when FSDP flattened it")
        shape, strides = tuple(spec.shape) if spec else local_shape, row_major(local_shape)
        if not part.in_shard:
            yield no_piece(name, shape)
            return
        begin, end = part.intra_param_start_idx, part.intra_param_end_idx + 1
        for box, offset in shard.slices(begin, end, part.offset_in_shard, strides):
            yield Piece(name, shape, box, offset, strides)
