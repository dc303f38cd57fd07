"""Megatron-Core's model chunks as a source. `inventory` finds their weights, and `description` the hub's names."""

import sys
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import nn

from reshard._endpoints import Source
from reshard._errors import InputError
from reshard._layout import Buffer
from reshard._trainers.megatron.data_parallel import DataParallel, data_parallel_of
from reshard._trainers.megatron.description import Description, describe
from reshard._trainers.megatron.inventory import ChunkInventory, wrappers
from reshard._trainers.megatron.offload import HostViews, is_freed
from reshard._utils.cuda import gpu_among, join_streams


def is_megatron(model: object) -> bool:
    """Whether `model` is a Megatron-Core model chunk, wrapped or not, or a list of them."""
    base = getattr(sys.modules.get("megatron.core.transformer.module"), "MegatronModule", None)
    chunks = _listed(model)
    if base is None or not chunks:
        return False
    return all(isinstance(chunk, nn.Module) and isinstance(wrappers(chunk)[-1], base) for chunk in chunks)


class MegatronSource(Source):
    """One rank's chunks. `config` is the text of the model's Hugging Face config.json; the default is the engine's."""

    def __init__(self, chunks: nn.Module | Sequence[nn.Module], config: str | None = None) -> None:
        self._model = chunks
        self._data_parallel: list[DataParallel] = []
        self._config = config
        self._engine_config: str | None = None
        self._description = Description([], {})
        self._host_views = HostViews()

    def set_engine_config(self, config: str | None) -> None:
        self._engine_config = config

    def describe(self) -> Sequence[Buffer]:
        config, origin = self._config, "the Sender's config"
        if config is None:
            config, origin = self._engine_config, "the engine's config"
        if config is None:
            raise InputError(
                "Megatron's tensors get their names from the model's Hugging Face config, and the engine has none to "
                "offer; give it to the Sender as `config`"
            )
        self._description = describe(self._inventory, config, origin)
        return self._description.buffers

    def aliases(self) -> Mapping[str, str]:
        return self._description.aliases

    def acquire(self, version: int) -> Sequence[torch.Tensor]:
        self._data_parallel = [one for chunk in _listed(self._model) for one in data_parallel_of(wrappers(chunk))]
        # This comes before any refusal that only some ranks would make, since the others would wait in it.
        for wrapper in self._data_parallel:
            wrapper.finish_gather()
        join_streams(group for wrapper in self._data_parallel for group in wrapper.bucket_groups())
        self._inventory = self._inventory.current(self._chunks)
        tensors = self._inventory.tensors()
        flats = [flat for wrapper in self._data_parallel for flat in wrapper.flat_buffers()]
        offloaded = [flat for flat in flats if is_freed(flat.param_data)]
        return self._host_views.replace(self._inventory.weights, tensors, offloaded) if offloaded else tensors

    def computed(self, acquired: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        if not (trace := self._description.trace):
            return ()
        return trace.compute({w.name: tensor for w, tensor in zip(self._inventory.weights, acquired, strict=True)})

    def parameter_views(self) -> tuple[Sequence[str], list[torch.Tensor]]:
        flats = [flat.param_data for wrapper in self._data_parallel for flat in wrapper.quiet_buffers()]
        return ["a flat buffer of DistributedDataParallel"] * len(flats), flats

    def state_indices(self) -> Sequence[int]:
        return self._inventory.state_places

    def gpu_index(self) -> int | None:
        return gpu_among(parameter for chunk in self._chunks for parameter in chunk.parameters())

    @property
    def _chunks(self) -> list[nn.Module]:
        return [wrappers(chunk)[-1] for chunk in _listed(self._model)]

    @cached_property
    def _inventory(self) -> ChunkInventory:
        return ChunkInventory(self._chunks)


def _listed(model: Any) -> list[Any]:
    return list(model) if isinstance(model, list | tuple | nn.ModuleList) else [model]
