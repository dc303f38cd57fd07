"""Chooses the adapter for what a trainer holds."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from reshard._endpoints import Source
from reshard._errors import InputError
from reshard._megatron import MegatronSource, is_megatron
from reshard._torch.module import ModuleSource


def source_for(model: Any, config: Any) -> Source:
    if isinstance(model, Source):
        return model
    if is_megatron(model):
        return MegatronSource(model, config_text(config))
    if isinstance(model, torch.nn.Module):
        return ModuleSource(model)
    raise InputError(
        f"the model must be a torch.nn.Module, Megatron's chunks or a reshard.Source, not a {type(model).__name__}"
    )


def config_text(config: Any) -> str | None:
    """The text of a config.json, from a path to it or its folder, a dict, or transformers' object."""
    if config is None:
        return None
    if isinstance(config, str | os.PathLike):
        path = Path(config, "config.json") if Path(config).is_dir() else Path(config)
        try:
            return path.read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise InputError(f"cannot read the config {path}: {error}") from error
    if isinstance(config, Mapping):
        return json.dumps(dict(config), default=str)
    if hasattr(config, "to_json_string"):
        return str(config.to_json_string(use_diff=False))
    raise InputError(f"the config must be a path, a dict or a config of transformers, not a {type(config).__name__}")
