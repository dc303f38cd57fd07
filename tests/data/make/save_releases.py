"""Saves a toy model in three ways, named after the running PyTorch release, since each pickles its meshes otherwise."""

import contextlib
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from common import fresh_folder
from world import run_ranks

RELEASE = "".join(torch.__version__.split(".")[:2])


def toy() -> nn.Module:
    """Its elements count up, so every release makes the same model."""
    model = nn.Sequential(nn.Embedding(3, 4), nn.Linear(4, 8, bias=False), nn.Linear(8, 6, bias=False))
    nn.utils.vector_to_parameters(torch.arange(92.0), model.parameters())
    for parameter in model.parameters():
        parameter.data = parameter.data.half()
    return model


def toy_folder(name: str) -> Path:
    folder = fresh_folder(f"toy--{name}")
    (folder / "config.json").write_text('{"model_type": "toy"}\n')
    return folder


def write(fsdp1: Path, fsdp2: Path, distributed: Path) -> None:
    file = f"model_world_size_4_rank_{dist.get_rank()}.pt"
    flat = FullyShardedDataParallel(toy(), device_id=torch.device("cpu"))
    FullyShardedDataParallel.set_state_dict_type(flat, StateDictType.SHARDED_STATE_DICT)
    torch.save(flat.state_dict(), fsdp1 / file)

    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("shard", "tp"))
    model = parallelize_module(toy(), mesh["tp"], {"1": ColwiseParallel(), "2": RowwiseParallel()})
    fully_shard(model, mesh=mesh["shard"])
    torch.save(model.state_dict(), fsdp2 / file)
    with contextlib.chdir(distributed.parent):
        dcp.save(model.state_dict(), checkpoint_id=distributed.name)  # type: ignore[attr-defined, unused-ignore]


def main() -> None:
    save_file(toy().state_dict(), toy_folder("safetensors") / "model.safetensors")
    folders = [toy_folder(f"torch{RELEASE}-{form}") for form in ("fsdp1-s4", "fsdp2-s2-tp2", "dcp-s2-tp2")]
    run_ranks(4, partial(write, *folders))


if __name__ == "__main__":
    main()
