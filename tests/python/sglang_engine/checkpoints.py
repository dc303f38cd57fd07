"""Tiny checkpoints, in versions that differ in every tensor, and a trainer that holds one."""

import json
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file

import reshard
from jobs import assert_same_bits

MODELS = Path(__file__).parents[2] / "data" / "models"


def write(folder, config, tensors):
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")
    return folder


def read(folder):
    return load_file(folder / "model.safetensors")


def versions(name, out, count=3, **changes):
    """Folders with versions 0, 1, ... of a model in tests/data."""
    config = json.loads((MODELS / name / "config.json").read_text())
    tensors = read(MODELS / name)
    if config.pop("mlp_bias", False):  # SGLang has no place for these.
        tensors = {key: tensor for key, tensor in tensors.items() if not (".mlp." in key and key.endswith(".bias"))}
    if "decoder_sparse_step" in config:  # SGLang gives every layer of a Qwen MoE experts.
        config |= {"decoder_sparse_step": 1, "mlp_only_layers": []}
        prefix = next(key for key in tensors if ".mlp.experts." in key).partition("experts.")[0]
        mixture = {key.removeprefix(prefix): tensor for key, tensor in tensors.items() if key.startswith(prefix)}
        tensors = {key: tensor for key, tensor in tensors.items() if ".mlp." not in key}
        for layer in range(config["num_hidden_layers"]):
            tensors |= {f"model.layers.{layer}.mlp.{key}": tensor for key, tensor in mixture.items()}
    if config["model_type"] == "deepseek_v3":  # The hub's configs have these, and SGLang needs them.
        config |= {"moe_layer_freq": 1, "topk_method": "noaux_tc", "scoring_func": "sigmoid"}
    if changes.get("tie_word_embeddings"):
        tensors.pop("lm_head.weight", None)
    generator = torch.Generator().manual_seed(0)

    def random():
        return {key: torch.randn(t.shape, generator=generator).div(4).to(t.dtype) for key, t in tensors.items()}

    return [write(out / f"version{version}", config | changes, random()) for version in range(count)]


class Trainer(reshard.Source):
    """Holds this rank's rows of `checkpoints[version]`, each of which is a folder or a dictionary."""

    def __init__(self, checkpoints):
        self.checkpoints = [read(c) if isinstance(c, Path) else c for c in checkpoints]

    def rows(self, tensor):
        rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        return range(len(tensor) * rank // ranks, len(tensor) * (rank + 1) // ranks)

    def describe(self):
        return [
            reshard.Buffer.holding(name, t.shape, t.dtype, (self.rows(t), *map(range, t.shape[1:])))
            for name, t in self.checkpoints[-1].items()
        ]

    def acquire(self, version):
        return [t[self.rows(t).start : self.rows(t).stop] for t in self.checkpoints[version].values()]


def assert_ranks_equal(got, wanted):
    assert len(got) == len(wanted)
    for one, other in zip(got, wanted, strict=True):
        assert_same_bits(one, other)


def assert_serves(running, folder):
    """In a job, only its first rank looks, and the others wait for it."""
    if not dist.is_initialized() or dist.get_rank() == 0:
        assert_ranks_equal(running.tensors(), running.fresh_load(folder))
    if dist.is_initialized():
        dist.barrier()
