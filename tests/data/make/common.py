"""Paths, layout specs and the recording format, shared by the scripts in this folder."""

import json
import shutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors.torch import load_file

DATA = Path(__file__).resolve().parent.parent
MODELS = DATA / "models"
CHECKPOINTS = DATA / "checkpoints"
RECORDED = DATA / "recorded"
DTYPES = {torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16"}

Tensors = dict[str, torch.Tensor]
# For each buffer of one rank: its type, its shape and the hash of its bytes.
Summary = dict[str, tuple[str, list[int], str]]


@dataclass(frozen=True)
class Case:
    """One model in one layout, recorded in `recorded/<model>--<name>.json`."""

    model: str
    name: str
    spec: str

    def __str__(self) -> str:
        return f"{self.model}--{self.name}"

    def get(self, key: str) -> int | None:
        """The number that the spec gives for `key`, if any."""
        settings = dict(item.split("=") for item in self.spec.partition(":")[2].split(","))
        return int(settings[key]) if key in settings else None

    def size(self, key: str) -> int:
        return self.get(key) or 1


def selected(cases: Sequence[Case]) -> Iterator[Case]:
    """The cases whose names contain a word of the command line; all of them if it has none."""
    words = sys.argv[1:] or [""]
    return (case for case in cases if any(word in str(case) for word in words))


def fresh_folder(name: str) -> Path:
    """An empty folder for the checkpoint `name`."""
    shutil.rmtree(CHECKPOINTS / name, ignore_errors=True)
    (CHECKPOINTS / name).mkdir(parents=True)
    return CHECKPOINTS / name


def model_folder(model: str) -> Path:
    """Models that serve only to test the readers lie among the checkpoints."""
    return MODELS / model if (MODELS / model).exists() else CHECKPOINTS / f"{model}--safetensors"


def read_config(model: str) -> dict[str, Any]:
    config: dict[str, Any] = json.loads((model_folder(model) / "config.json").read_text())
    return config


def read_weights(model: str) -> Tensors:
    return dict(load_file(model_folder(model) / "model.safetensors"))


def version4_fields(config: Mapping[str, Any]) -> dict[str, Any]:
    """What a reader that expects transformers 4 misses in a config from version 5."""
    fields = {}
    if "rope_parameters" in config:
        fields["rope_theta"] = config["rope_parameters"]["rope_theta"]
    if config["model_type"] == "qwen3_moe" and "num_local_experts" in config:
        fields["num_experts"] = config["num_local_experts"]
    return fields


def hash_bytes(tensor: torch.Tensor) -> str:
    raw = tensor.detach().flatten().contiguous().view(torch.uint8).numpy().tobytes() if tensor.numel() else b""
    return str(xxhash.xxh64_hexdigest(raw))


def summarize(buffers: Mapping[str, torch.Tensor]) -> Summary:
    """Describes one rank's buffers. Recorders start from NaN, so one that is left marks a gap in a loader."""
    if unfilled := [name for name, tensor in buffers.items() if tensor.isnan().any()]:
        raise ValueError(f"not every element was loaded in {unfilled}")
    return {name: (DTYPES[tensor.dtype], list(tensor.shape), hash_bytes(tensor)) for name, tensor in buffers.items()}


def write_recording(case: Case, made_by: str, ranks: Sequence[Summary]) -> None:
    def block(rank: Summary) -> str:
        lines = (f'"{name}":{json.dumps(rank[name], separators=(",", ":"))}' for name in sorted(rank))
        return "{\n" + ",\n".join(lines) + "\n}"

    header = f'"made_by":"{made_by}","model":"{case.model}","spec":"{case.spec}"'
    RECORDED.mkdir(exist_ok=True)
    (RECORDED / f"{case}.json").write_text(f'{{{header},"ranks":[{",".join(map(block, ranks))}]}}\n')
    print(f"{case}: {len(ranks)} ranks, {sum(map(len, ranks))} buffers", flush=True)
