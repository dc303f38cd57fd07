"""Files of families in version 1, and what they give. record_families.py runs this with the first release."""

import hashlib
import json
import os
from math import prod
from pathlib import Path
from unittest import mock

import torch

import reshard
from reshard import _core

ROOT = Path(__file__).parents[3]
# A spec and its number of ranks.
SPECS = {"hf": 1, "fsdp1:shard=3": 3, "fsdp2:shard=3,tp=2": 6, "megatron:tp=2": 2, "megatron:mtp=1": 1, "vllm:tp=2": 2}
LATENT = ["kv_down", "kv_down_norm", "kv_up", "q", "q_down", "q_down_norm", "q_up", "o"]


def modules(roles, **fields):
    return [{"role": role, "name": f"e.{{}}.{role}" if "expert_" in role else f"m.{role}"} | fields for role in roles]


def ours(**fields):
    return {"format": "reshard-families", "version": 1, "families": [{"model_type": "ours"} | fields]}


FIRST_RELEASE = json.loads((ROOT / "backends/models/version1/families.json").read_text())
MANUAL = json.loads((ROOT / "tests/data/families/version-1.json").read_text())
MIXTURE = [
    *modules(["shared_up", "shared_gate", "shared_down", "expert_down", "router"], bias=True),
    *modules(["router_bias", "shared_scale"], **{"if": "extras"}),
    *modules(["expert_up", "expert_gate"], bias="extras"),
]
ATTENTION = modules(["o", "v", "k", "q"], bias="biased") + modules(["k_norm", "q_norm"], **{"if": "extras"})
NORMS = modules(["post_attention_norm", "input_norm"], bias=True)

# A file, a model of tests/data, and changes to its config.
CASES = {model.name: (FIRST_RELEASE, model.name, {}) for model in sorted((ROOT / "tests/data/models").iterdir())} | {
    "kimi_k2": (FIRST_RELEASE, "deepseek_v3", {"model_type": "kimi_k2"}),
    "smollm3": (MANUAL, "llama", {"model_type": "smollm3", "tie_word_embeddings": None}),
    "seed_oss": (MANUAL, "llama", {"model_type": "seed_oss", "attention_bias": False, "attention_out_bias": True}),
    "new-name": (ours(like="qwen2_moe"), "qwen2_moe", {"model_type": "ours"}),
    "no-defaults": (ours(like="qwen3", defaults={}), "qwen3", {"model_type": "ours", "head_dim": None}),
    "no-mtp": (ours(like="glm4_moe", mtp=False), "glm4_moe", {"model_type": "ours"}),
    "no-mixture": (ours(like="glm4_moe", mixture=[]), "glm4_moe", {"model_type": "ours"}),
    "no-mlp": (ours(like="glm4_moe", mlp=[]), "glm4_moe", {"model_type": "ours"}),
    "latent": (ours(like="llama", attention=modules(LATENT, bias=True)), "deepseek_v3", {"model_type": "ours"}),
    **{
        f"from-nothing-{extras}": (
            ours(architecture="Ours", attention=ATTENTION, mixture=MIXTURE, norms=NORMS, defaults={"biased": True}),
            "glm4_moe",
            {"model_type": "ours", "extras": extras},
        )
        for extras in (False, True)
    },
}


def filled(buffer, tensors):
    """What `buffer` holds of `tensors`, with zeros for padding."""
    held = torch.zeros(prod(buffer.shape), dtype=torch.float64)
    for piece in buffer.pieces:
        part = tensors[piece.name][tuple(slice(axis.start, axis.stop) for axis in piece.box)]
        held.as_strided(part.shape, piece.strides or part.contiguous().stride(), piece.offset).copy_(part)
    return held.view(buffer.shape)


def fingerprint(spec, ranks, folder):
    """Of which element lies where, however the pieces are drawn. None if the spec is refused."""
    try:
        layout = _core.Layout.from_spec(spec, folder, None)
    except reshard.InputError:
        return None
    numbered, count = {}, 1
    for name, info in sorted(layout.tensors().items()):
        numbered[name] = torch.arange(count, count := count + prod(info.shape)).view(info.shape)
    digest = hashlib.sha256(repr(list(numbered)).encode())
    for rank in range(ranks):
        for buffer in layout.buffers(rank):
            digest.update(f"{rank} {buffer.name} {buffer.dtype} {buffer.shape}".encode())
            digest.update(filled(buffer, numbered).numpy().tobytes())
    return digest.hexdigest()[:16]


def fingerprints(case, folder, with_file=True):
    file, model, changes = CASES[case]
    config = json.loads((ROOT / "tests/data/models" / model / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))
    (folder / "families.json").write_text(json.dumps(file))
    with mock.patch.dict(os.environ, RESHARD_FAMILIES=str(folder / "families.json") if with_file else ""):
        return {spec: fingerprint(spec, ranks, folder) for spec, ranks in SPECS.items()}
