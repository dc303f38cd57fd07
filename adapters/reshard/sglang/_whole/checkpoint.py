"""What an engine expects to be sent. SGLang dies of a wrong shape, and passes over some wrong names in silence."""

import json
import re
import struct
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from reshard import Shape, TensorInfo
from reshard._errors import InputError, some_of
from reshard._utils.sub_models import NESTINGS, left_unchanged, name_among

_MAX_HEADER_BYTES = 100_000_000  # The limit of the safetensors format.
_CASTABLE = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_OTHERS = {
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
_HEAD = "lm_head.weight"


def find_folder(model_path: str | Path) -> Path | None:
    """`model_path` is a folder, or the name of a model in this host's Hugging Face cache."""
    if Path(model_path).is_dir():
        return Path(model_path)
    try:
        from huggingface_hub import try_to_load_from_cache

        config = try_to_load_from_cache(str(model_path), "config.json")
    except (ImportError, ValueError):
        return None
    return Path(config).parent if isinstance(config, str) else None


def read_config(model_path: str | Path) -> str | None:
    """The text of its config.json. None if this host has none."""
    folder = find_folder(model_path)
    return (folder / "config.json").read_text() if folder and (folder / "config.json").exists() else None


def _with_text_model(config: str) -> dict[str, Any]:
    settings = json.loads(config)
    return dict((settings.get("text_config") or {}) | settings)


def read_settings(model_path: str | Path) -> dict[str, Any] | None:
    """The settings in its config, with those of its text model. None if that cannot be read on this host."""
    try:
        return _with_text_model(config) if (config := read_config(model_path)) else None
    except (OSError, ValueError, TypeError, AttributeError):
        return None


def is_quantized(model_path: str | Path) -> bool | None:
    """None if its config cannot be read on this host."""
    if (folder := find_folder(model_path)) is None or (settings := read_settings(folder)) is None:
        return None
    return "quantization_config" in settings or (folder / "hf_quant_config.json").exists()


def _read_header(path: Path) -> dict[str, tuple[Shape, str]]:
    with path.open("rb") as file:
        (size,) = struct.unpack("<Q", file.read(8))
        if size > _MAX_HEADER_BYTES:
            raise ValueError(f"{path.name} claims a header of {size} bytes")
        header = json.loads(file.read(size))
    return {name: (tuple(entry["shape"]), entry["dtype"]) for name, entry in header.items() if name != "__metadata__"}


def _files(folder: Path) -> list[Path]:
    index = folder / "model.safetensors.index.json"
    if index.exists():
        return [folder / name for name in sorted(set(json.loads(index.read_text())["weight_map"].values()))]
    return sorted(path for path in folder.glob("*.safetensors") if not path.name.startswith("model-rank-"))


class Checkpoint:
    """The names, shapes and types in a Hugging Face checkpoint. Only its headers are read."""

    def __init__(self, model_path: str | Path) -> None:
        self.path = model_path
        folder = find_folder(model_path)
        try:
            self._tensors = {k: v for file in (_files(folder) if folder else ()) for k, v in _read_header(file).items()}
            if folder is None or not self._tensors:
                raise InputError(
                    f"there is no safetensors checkpoint at {model_path} on this host to check the tensors against, "
                    "and a wrong one would kill SGLang: name a copy with checkpoint=, or pass validate=False"
                )
            self.config = (folder / "config.json").read_text()
            settings = _with_text_model(self.config)
        except (OSError, ValueError, KeyError, TypeError, AttributeError, struct.error) as error:
            raise InputError(f"cannot read the checkpoint at {model_path}: {error!r}") from error
        self._layers = settings.get("num_hidden_layers")
        embedding = next((name for name in self._tensors if name.endswith("embed_tokens.weight")), None)
        self._stored = frozenset(self._tensors)
        self._head = next((one(_HEAD) for one in NESTINGS if one("model.embed_tokens.weight") == embedding), _HEAD)
        # transformers leaves the setting out where it has the model's default value.
        self._tied = embedding is not None and settings.get("tie_word_embeddings", self._head not in self._stored)
        if embedding is not None and self._tied:
            self._tensors.setdefault(self._head, self._tensors[embedding])

    def __contains__(self, name: str) -> bool:
        return name in self._stored

    def name_of(self, name: str) -> str:
        """Returns its own name for one of the trainer's, which may hold only the language model."""
        return name_among(name, self._tensors)

    def check(self, tensors: Iterable[tuple[str, torch.Tensor | TensorInfo]]) -> None:
        """Raises InputError unless the checkpoint has each tensor, with its shape and a type that it casts to."""
        for name, tensor in tensors:
            if self.name_of(name) not in self._tensors:
                if name.endswith("rotary_emb.inv_freq"):
                    continue
                raise InputError(f"the trainer has {name}, but the engine's checkpoint at {self.path} does not")
            shape, dtype = self._tensors[self.name_of(name)]
            if tuple(tensor.shape) != shape:
                raise InputError(
                    f"{name} is {list(tensor.shape)} in the trainer, "
                    f"but {list(shape)} in the engine's checkpoint at {self.path}"
                )
            castable = tensor.dtype in _CASTABLE.values()
            if castable != (dtype in _CASTABLE) or _OTHERS.get(dtype, tensor.dtype) != tensor.dtype:
                raise InputError(
                    f"{name} is {tensor.dtype} in the trainer, but {dtype} in the engine's checkpoint at {self.path}"
                )

    def check_complete(self, names: Collection[str], excluded: Collection[str] = ()) -> set[str]:
        """Returns the parts that the trainer's `names` leave unchanged. Raises InputError if any may not be left."""
        sent = set(map(self.name_of, names))
        missing = dict.fromkeys(name for name in self._tensors if name not in sent and not self._is_optional(name))
        left = left_unchanged(missing, sent, excluded, self.config)
        if lacking := [name for name in missing if name not in left]:
            raise InputError(f"the engine's checkpoint at {self.path} has {some_of(lacking)}, but the trainer does not")
        return set(left.values())

    def check_all(self, tensors: Mapping[str, torch.Tensor | TensorInfo]) -> None:
        self.check(tensors.items())
        self.check_complete(tensors)

    def _is_optional(self, name: str) -> bool:
        layer = re.match(r"model\.layers\.(\d+)\.", name)
        predicts_more_tokens = "mtp" in name.split(".") or bool(
            layer and self._layers and int(layer[1]) >= self._layers
        )
        return predicts_more_tokens or name.endswith("inv_freq") or (name == self._head and self._tied)
