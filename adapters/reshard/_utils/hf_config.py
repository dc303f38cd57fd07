"""A model's config.json, in whichever form the user has it."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from reshard._errors import InputError


def is_of_transformers(config: Any) -> bool:
    return hasattr(config, "to_json_string")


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
    if is_of_transformers(config):
        return str(config.to_json_string(use_diff=False))
    raise InputError(f"the config must be a path, a dict or a config of transformers, not a {type(config).__name__}")
