"""Chooses the adapter for what a trainer holds."""

from typing import Any

from torch import nn

from reshard._endpoints import Source
from reshard._errors import InputError
from reshard._trainers.megatron import MegatronSource, is_megatron
from reshard._trainers.torch.lora import AdapterSource, MergingSource, has_adapters
from reshard._trainers.torch.module import ModuleSource
from reshard._utils.hf_config import config_text


def source_for(model: Any, config: Any, lora: str) -> Source:
    if lora not in ("merged", "adapters"):
        raise InputError(f'lora must be "merged" or "adapters", not {lora!r}')
    if isinstance(model, nn.Module) and has_adapters(model) and not is_megatron(model):
        return MergingSource(model) if lora == "merged" else AdapterSource(model)
    if lora == "adapters":
        raise InputError("the adapters alone were asked for, but the model has none from PEFT")
    if isinstance(model, Source):
        return model
    if is_megatron(model):
        return MegatronSource(model, config_text(config))
    if isinstance(model, nn.Module):
        return ModuleSource(model)
    raise InputError(
        f"the model must be a torch.nn.Module, Megatron's chunks or a reshard.Source, not a {type(model).__name__}"
    )
