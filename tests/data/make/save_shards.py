"""Writes engine shards of a few KiB with the program, and prints the digest that each model has as `hf`."""

import json
import random
import subprocess
import sys
import tempfile
from math import prod
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2] / "cli"))
from support import PROGRAM, ROOT, Tensor, write_tensors

HIDDEN, VOCABULARY, EXPERTS = 2, 5, 2
MIXTRAL = {"model_type": "mixtral", "num_hidden_layers": 2, "head_dim": 2, "intermediate_size": 4}
MIXTRAL |= {"num_attention_heads": 2, "num_local_experts": EXPERTS, "num_experts_per_tok": 1}
# A fused parameter's parts must be whole blocks of FP8.
LLAMA = {"model_type": "llama", "num_hidden_layers": 1, "head_dim": 128, "intermediate_size": 128}
LLAMA |= {"num_attention_heads": 1}
COMMON = {"hidden_size": HIDDEN, "vocab_size": VOCABULARY, "num_key_value_heads": 1, "dtype": "bfloat16"}
CASES = {
    "vllm-dp2-pp2": (MIXTRAL, "vllm:dp=2,pp=2,ep=2", "bf16"),
    "sglang-tp2": (MIXTRAL, "sglang:tp=2", "bf16"),
    "vllm-fp8": (LLAMA, "vllm", "fp8-block"),
}


def shapes_of(config):
    head, width = config["head_dim"], config["intermediate_size"]
    queries = head * config["num_attention_heads"]
    layer = {"input_layernorm": [HIDDEN], "post_attention_layernorm": [HIDDEN], "self_attn.o_proj": [HIDDEN, queries]}
    layer |= {f"self_attn.{name}_proj": [rows, HIDDEN] for name, rows in (("q", queries), ("k", head), ("v", head))}
    if config is LLAMA:
        mlps = [("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj")]
    else:
        layer["block_sparse_moe.gate"] = [EXPERTS, HIDDEN]
        mlps = [[f"block_sparse_moe.experts.{expert}.w{n}" for n in (1, 3, 2)] for expert in range(EXPERTS)]
    for gate, up, down in mlps:
        layer |= {gate: [width, HIDDEN], up: [width, HIDDEN], down: [HIDDEN, width]}
    shapes = {"model.embed_tokens": [VOCABULARY, HIDDEN], "lm_head": [VOCABULARY, HIDDEN], "model.norm": [HIDDEN]}
    return shapes | {
        f"model.layers.{n}.{name}": layer[name] for n in range(config["num_hidden_layers"]) for name in layer
    }


def noise(shape, generator):
    """Between 0.5 and 2."""
    return Tensor("BF16", shape, b"".join(generator.randbytes(1) + b"\x3f" for _ in range(prod(shape))))


def reshard(*words):
    return subprocess.run([PROGRAM, *words], check=True, stdout=subprocess.PIPE, text=True).stdout


for case, (config, spec, dtype) in CASES.items():
    with tempfile.TemporaryDirectory() as scratch:
        model, whole = Path(scratch, "model"), Path(scratch, "whole")
        model.mkdir()
        (model / "config.json").write_text(json.dumps(config | COMMON) + "\n")
        generator = random.Random(0)
        write_tensors(model, {f"{name}.weight": noise(shape, generator) for name, shape in shapes_of(config).items()})
        reshard("convert", model, "--to", spec, "--dtype", dtype, "-o", ROOT / "tests/data/shards" / case)
        reshard("convert", model, "--to", "hf", "--dtype", dtype, "-o", whole)
        print(case, json.loads(reshard("inspect", whole, "--digest", "--json"))["digest"])
