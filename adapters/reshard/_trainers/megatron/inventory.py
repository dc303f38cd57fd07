"""Which tensors a rank's chunks have, and which part of the whole model each is."""

import dataclasses
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from reshard._core import ModuleStructure, look_up
from reshard._errors import InputError
from reshard._layout import Box, Shape
from reshard._trainers.torch.slot import identity

_PLAIN_TYPES = frozenset({torch.Tensor, nn.Parameter})


def wrappers(module: nn.Module) -> list[nn.Module]:
    """DDP, Float16Module and torch.compile from the outside in, and last the module that they wrap."""
    inner = module._modules.get("module", module._modules.get("_orig_mod"))
    return [module] if inner is None else [module, *wrappers(inner)]


def language_model_of(chunk: Any) -> Any:
    """The chunk itself, unless it also has a vision tower."""
    inner = chunk._modules.get("language_model")
    return chunk if inner is None else wrappers(inner)[-1]


def is_tied(chunk: Any) -> bool:
    return bool(getattr(language_model_of(chunk), "share_embeddings_and_output_weights", False))


class Shard(NamedTuple):
    """This mirrors backends/trainers/megatron/sharded_tensor.h."""

    key: str
    shape: Shape
    box: Box
    offset: int
    strides: tuple[int, ...]


class DescribedTensor(NamedTuple):
    name: str
    dtype: torch.dtype
    shape: Shape
    shards: list[Shard]


class ChunkInventory:
    """The chunks' weights, and where to look each up: they may be rebound or replaced between updates."""

    def __init__(self, chunks: Sequence[Any]) -> None:
        self.weights: list[DescribedTensor] = []
        self._tables: list[Mapping[str, Any]] = []
        self._keys: list[str] = []
        self.state_places: list[int] = []  # Of the weights that are no parameters.
        self.flaws: list[str] = []  # Why the weights' `shards` are not complete. Only a family needs them.
        stages = chunks[0].config.virtual_pipeline_model_parallel_size or 1
        if len(chunks) != stages:
            raise InputError(
                f"the Megatron model has {stages} virtual stages on each rank, and the Sender was given {len(chunks)} "
                "chunks; give it the list of them all"
            )
        for index, chunk in enumerate(chunks):
            self._add_chunk(chunk, f"model{index}." if len(chunks) > 1 else "")
        self.chunks = list(chunks)
        self._structure = ModuleStructure([module for chunk in chunks for module in chunk.modules()])

    def current(self, chunks: Sequence[Any]) -> "ChunkInventory":
        """Another one if the modules have changed, provided that they have the same weights."""
        if list(chunks) == self.chunks and self._structure.is_current():
            return self
        fresh = ChunkInventory(chunks)
        if changed := {weight.name for weight in self.weights} ^ {weight.name for weight in fresh.weights}:
            raise InputError(f"{min(changed)} was added or removed after the first update; make a new Sender")
        for old, new in zip(self.weights, fresh.weights, strict=True):
            if old != new:
                raise InputError(f"{old.name} has another type, shape or place than at first; make a new Sender")
        return fresh

    def tensors(self) -> list[torch.Tensor]:
        tensors = look_up(self._tables, self._keys)
        if not _PLAIN_TYPES.issuperset(map(type, tensors)):
            for weight, tensor in zip(self.weights, tensors, strict=True):
                _require_plain(weight.name, tensor)
        return tensors

    def names_by_place(self) -> dict[tuple[int, str], str]:
        """Each weight's name, by the id of the module's dictionary that has it and its key there."""
        return {(id(table), key): w.name for table, key, w in zip(self._tables, self._keys, self.weights, strict=True)}

    def _add_chunk(self, chunk: Any, prefix: str) -> None:
        from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory

        unseen = {}
        for name, parameter in chunk.named_parameters():
            _require_plain(prefix + name, parameter)
            if parameter.numel():
                unseen[id(parameter)] = name
        unseen.pop(id(_unused_head(chunk)), None)
        # Megatron would fall back on its global groups, which a model with its own need not have set up.
        group = getattr(getattr(language_model_of(chunk), "pg_collection", None), "dp_cp", None)
        metadata = {} if group is None else {"dp_cp_group": group}
        own_names = {identity(parameter): name for name, parameter in chunk.named_parameters()}
        for name, record in chunk.sharded_state_dict(metadata=metadata).items():
            if not isinstance(record, ShardedTensor | ShardedTensorFactory) or "_extra_state" in name:
                continue
            if not record.data.numel():
                continue
            table, leaf = _locate(chunk, name)
            if leaf not in table:  # Gemma 4 saves its attention under a name that no module has.
                name = own_names.get(identity(record.data), name)
                table, leaf = _locate(chunk, name)
            tensor = table.get(leaf)
            if tensor is None or identity(tensor) != identity(record.data):
                self.flaws.append(f"sharded_state_dict() has {prefix}{name}, which is not the model's own tensor")
                continue
            unseen.pop(id(tensor), None)
            if not (shards := _shards(record)):
                self.flaws.append(f"Megatron rearranges {prefix}{name} to save it, so it cannot be read in place")
            self._add(prefix + name, table, leaf, shards)
        for name in unseen.values():
            self.flaws.append(f"{prefix}{name} is a parameter, but sharded_state_dict() does not say how it is cut")
            self._add(prefix + name, *_locate(chunk, name), [])

    def _add(self, name: str, table: Mapping[str, Any], key: str, shards: list[Shard]) -> None:
        tensor = table[key]
        self.state_places += [] if isinstance(tensor, nn.Parameter) else [len(self.weights)]
        self.weights.append(DescribedTensor(name, tensor.dtype, tuple(tensor.shape), shards))
        self._tables.append(table)
        self._keys.append(sys.intern(key))


def _unused_head(chunk: Any) -> torch.Tensor | None:
    """The stage with the MTP layers uses its copy of the embedding for a tied head, but allocates one all the same."""
    model = language_model_of(chunk)
    has_copy = is_tied(chunk) and getattr(model, "mtp_process", False)
    return getattr(getattr(model, "output_layer", None), "weight", None) if has_copy else None


def _locate(module: nn.Module, name: str) -> tuple[Mapping[str, Any], str]:
    """The dictionary that should hold the tensor `name`, and its key there."""
    *steps, leaf = name.split(".")
    for step in steps:
        child = module._modules.get(step)
        if child is None:
            return {}, leaf
        module = child if {"module", "_orig_mod"}.intersection(steps) else wrappers(child)[-1]
    return (module._buffers if leaf in module._buffers else module._parameters), leaf


def _require_plain(name: str, tensor: object) -> None:
    if type(tensor) not in _PLAIN_TYPES:
        raise InputError(
            f"{name} is a {type(tensor).__name__}, whose memory may not hold its values; of a Megatron model, reshard "
            "reads plain tensors only, so not those of fp8_param, fp4_param or FSDP"
        )


class _MetaTensor(torch.Tensor):
    """A tensor with no memory, whose views stay views: the legacy GroupedMLP would copy its transposed experts."""

    def contiguous(self, memory_format: torch.memory_format = torch.contiguous_format) -> torch.Tensor:
        return self


def _shards(record: Any) -> list[Shard]:
    """Returns none if they are not views of the tensor."""
    from megatron.core.dist_checkpointing.dict_utils import nested_values

    meta = torch.empty(record.data.shape, dtype=record.data.dtype, device="meta")
    parts: list[tuple[Any, Any]] = [(record, meta)]
    if hasattr(record, "build"):
        # A factory cuts its tensor up. It gets a stand-in, since the real one may be offloaded.
        built = dataclasses.replace(record, data=meta.as_subclass(_MetaTensor)).build()
        parts = [(part, getattr(part, "data", None)) for part in nested_values([built])]
    shards = []
    for part, view in parts:
        if view is None or view.untyped_storage() is not meta.untyped_storage():
            return []
        stacked = part.prepend_axis_num
        sizes = (1,) * stacked + tuple(view.shape)
        box = tuple(range(start, start + size) for start, size in zip(part.global_offset, sizes, strict=True))
        strides = (0,) * stacked + view.stride()
        shards.append(Shard(part.key, tuple(part.global_shape), box, int(view.storage_offset()), strides))
    return shards
