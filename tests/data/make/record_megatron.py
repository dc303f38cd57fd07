"""Records Megatron-Core's shards. Megatron does the cutting: each layout loads an unsharded model's checkpoint."""

import tempfile
from functools import partial

import megatron_gpt  # Comes first, to adapt Megatron to the CPU.

# isort: split
import torch
from megatron.core import __version__ as megatron_version
from megatron.core import dist_checkpointing

import megatron_import
from common import Case, Summary, Tensors, selected, summarize, write_recording
from world import run_ranks

CASES = [
    Case("llama", "megatron-tp8", "megatron:tp=8"),
    Case("llama", "megatron-tp2-pp2-vpp2", "megatron:tp=2,pp=2,vpp=2"),
    Case("qwen2", "megatron-tp4", "megatron:tp=4"),
    Case("qwen2", "megatron-tp2-pp2-dp2", "megatron:tp=2,pp=2,dp=2"),
    Case("qwen2", "megatron-pp2-vpp2", "megatron:pp=2,vpp=2"),
    Case("qwen3", "megatron-tp2-pp3-uneven", "megatron:tp=2,pp=3,first=1,last=2"),
    Case("qwen3", "megatron-pp2-vpp2-uneven", "megatron:pp=2,vpp=2,first=2"),
    Case("qwen3_moe", "megatron-dp3-ep3", "megatron:dp=3,ep=3"),
    Case("qwen3_moe", "megatron-tp2-pp2-dp2-ep2", "megatron:tp=2,pp=2,dp=2,ep=2"),
    Case("mixtral", "megatron-dp4-ep2-etp2", "megatron:dp=4,ep=2,etp=2"),
    Case("mixtral", "megatron-tp2-dp2-ep2-etp1", "megatron:tp=2,dp=2,ep=2,etp=1"),
    Case("deepseek_v3", "megatron-tp2-dp2-ep4-etp1", "megatron:tp=2,dp=2,ep=4,etp=1"),
    Case("deepseek_v3", "megatron-tp2-pp2-uneven", "megatron:tp=2,pp=2,last=1"),
    Case("deepseek_v3_lite", "megatron-tp4-ep2-etp2", "megatron:tp=4,ep=2,etp=2"),
    Case("mistral", "megatron-tp2-pp2", "megatron:tp=2,pp=2"),
    Case("qwen2_moe", "megatron-tp2-ep2-etp1", "megatron:tp=2,ep=2,etp=1"),
    Case("glm4_moe", "megatron-tp2-dp2-ep2", "megatron:tp=2,dp=2,ep=2"),
]


def save_unsharded(model: str, folder: str) -> None:
    whole = Case(model, "whole", "megatron:tp=1")
    (exact,) = megatron_gpt.build(whole, torch.float32)
    megatron_import.fill(exact, model)
    megatron_import.check_logits(exact, model)
    (gpt,) = megatron_gpt.build(whole, torch.bfloat16)
    megatron_import.fill(gpt, model)
    dist_checkpointing.save(gpt.sharded_state_dict(), folder)


def load_rank(case: Case, folder: str) -> Summary:
    chunks = {f"model{index}": chunk for index, chunk in enumerate(megatron_gpt.build(case, torch.bfloat16))}
    loaded = dist_checkpointing.load({key: chunk.sharded_state_dict() for key, chunk in chunks.items()}, folder)
    buffers: Tensors = {}
    for key, chunk in chunks.items():
        chunk.load_state_dict(loaded[key])
        prefix = f"{key}." if len(chunks) > 1 else ""
        buffers |= {prefix + name: tensor for name, tensor in megatron_import.weights_of(chunk).items()}
    return summarize(buffers)


def main() -> None:
    made_by = f"megatron-core {megatron_version}, torch {torch.__version__}"
    for case in selected(CASES):
        size = case.size("tp") * case.size("pp") * case.size("dp")
        with tempfile.TemporaryDirectory() as folder:
            run_ranks(1, partial(save_unsharded, case.model, folder))
            write_recording(case, made_by, run_ranks(size, partial(load_rank, case, folder)))


if __name__ == "__main__":
    main()
