"""Saves random bf16 weights of a Qwen2 config from two FSDP2 ranks.

Usage: torchrun --nproc-per-node 2 save_checkpoint.py CONFIG dcp|verl FOLDER
"""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import DTensor, Shard
from transformers import Qwen2Tokenizer

from shapes import shapes


def main() -> None:
    config, kind, folder = Path(sys.argv[1]).read_text(), sys.argv[2], Path(sys.argv[3])
    mesh = dist.init_device_mesh("cpu", (2,), mesh_dim_names=("fsdp",))
    rank = dist.get_rank()
    torch.manual_seed(rank)
    state = {}
    for shape in shapes(json.loads(config)):
        rows = torch.rand(shape.sizes[0] // 2, *shape.sizes[1:], dtype=torch.bfloat16)
        state[shape.name] = DTensor.from_local(rows, mesh, [Shard(0)])

    beside = folder if kind == "dcp" else folder / "huggingface"
    beside.mkdir(parents=True, exist_ok=True)
    if kind == "dcp":
        dcp.save(state, checkpoint_id=folder)
    else:
        torch.save(state, folder / f"model_world_size_2_rank_{rank}.pt")
    if rank == 0:
        (beside / "config.json").write_text(config)
    if rank == 0 and kind == "verl":
        (folder / "fsdp_config.json").write_text(json.dumps({"FSDP_version": 2, "world_size": 2}))
        Qwen2Tokenizer().save_pretrained(beside)  # verl's merger wants one.
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
