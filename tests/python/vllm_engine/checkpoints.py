"""Hub checkpoints with seeded noise in them, and a trainer that holds one."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

import reshard

DATA = Path(__file__).parents[2] / "data"
MODELS = DATA / "models"
FAMILIES = sorted(folder.name for folder in MODELS.iterdir())


def variant(original, folder, seed=None, without=(), **changes):
    """A copy of a checkpoint, with other values if there is a `seed`, and with `changes` to its config."""
    config = json.loads((original / "config.json").read_text()) | changes
    if config["architectures"] == ["DeepseekV3ForCausalLM"]:
        # transformers 5 leaves these out, and vLLM then builds another router.
        config |= {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
    tensors = {name: t for name, t in load_file(original / "model.safetensors").items() if name not in without}
    if seed is not None:
        generator = torch.Generator().manual_seed(seed)
        tensors = {name: torch.randn(t.shape, generator=generator).to(t.dtype) for name, t in tensors.items()}
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")
    return folder


class Files(reshard.Source):
    """Version n of the weights is the checkpoint in `folders[n]`."""

    def __init__(self, folders):
        self._folders = folders

    def describe(self):
        return [reshard.Buffer.holding(name, tensor.shape, tensor.dtype) for name, tensor in self._read(0)]

    def acquire(self, version):
        return [tensor for _, tensor in self._read(version)]

    def _read(self, version):
        return sorted(load_file(self._folders[version] / "model.safetensors").items())


def versions(original, folder, **changes):
    return [variant(original, folder / str(seed), seed, **changes) for seed in range(3)]
