"""Block FP8 of whole tensors in PyTorch, models that are large enough for it, and the program."""

import json
import os
import subprocess
import tempfile
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

BLOCK = 128
CONFIG = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [BLOCK, BLOCK]}


def spread(per_block, shape):
    return per_block.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)[: shape[0], : shape[1]]


def quantise(matrix, power_of_two=False):
    """The weight and its scales."""
    x = matrix.bfloat16().float()
    padded = torch.nn.functional.pad(x, (0, -x.shape[1] % BLOCK, 0, -x.shape[0] % BLOCK))
    largest = padded.view(len(padded) // BLOCK, BLOCK, -1, BLOCK).abs().amax(dim=(1, 3))
    if power_of_two:
        m = torch.exp2(-torch.ceil(torch.log2(largest.double() / 448))).float()
    else:
        m = torch.full_like(largest, 448) / largest  # A number over a tensor would multiply by the inverse.
    m[largest == 0] = 1
    return (x * spread(m, x.shape)).clamp(-448, 448).to(torch.float8_e4m3fn), torch.ones_like(m) / m


def is_projection(name):
    return name.endswith(("_proj.weight", "_proj_with_mqa.weight", ".w1.weight", ".w2.weight", ".w3.weight"))


def quantise_model(tensors, power_of_two=False, chosen=is_projection):
    result = {}
    for name, tensor in tensors.items():
        if chosen(name):
            result[name], result[f"{name}_scale_inv"] = quantise(tensor, power_of_two)
        else:
            result[name] = tensor if name.endswith("e_score_correction_bias") else tensor.bfloat16()
    return result


def dequantise_model(tensors, dtype):
    return {
        name: (t.float() * spread(tensors[f"{name}_scale_inv"].float(), t.shape) if t.itemsize == 1 else t).to(dtype)
        for name, t in tensors.items()
        if not name.endswith("_scale_inv")
    }


def uneven_noise(shape, generator=None):
    """Its magnitudes span many binades, so that neighbouring blocks, and the parts of one, have different maxima."""
    return torch.randn(shape, generator=generator) * torch.exp(2 * torch.randn(shape, generator=generator)) / 1000


# Sizes at which the families' shards are whole blocks under tp=2. Some matrices of DeepSeek end in a ragged one.
SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2, "num_key_value_heads": 2}
SIZES |= {"vocab_size": 67, "num_hidden_layers": 2, "max_position_embeddings": 64, "bos_token_id": 1, "eos_token_id": 2}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 256}
LATENT = {"q_lora_rank": 128, "kv_lora_rank": 128, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
GROUPS = {"n_routed_experts": 2, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
FAMILIES = {
    "qwen3": {"head_dim": 128, "tie_word_embeddings": True},
    "qwen3_moe": EXPERTS | {"head_dim": 128, "num_experts": 2, "num_hidden_layers": 1},
    "mixtral": {"head_dim": 128, "num_local_experts": 2, "num_hidden_layers": 1},
    "deepseek_v3": EXPERTS | LATENT | GROUPS | {"num_attention_heads": 4, "num_key_value_heads": 4},
}


def write(folder, config, tensors):
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")
    return folder


def read(folder):
    return json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")


def checkpoint(family, seed=0, dtype=torch.bfloat16, **changes):
    """The config and the tensors of a model on the hub."""
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES[family] | changes)
    with tempfile.TemporaryDirectory() as folder:
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        config, tensors = read(Path(folder))
    if family == "deepseek_v3":
        config |= {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "moe_layer_freq": 1}
    generator = torch.Generator().manual_seed(seed)
    types = {name: torch.float32 if name.endswith("correction_bias") else dtype for name in tensors}
    return config, {name: uneven_noise(tensors[name].shape, generator).to(types[name]) for name in sorted(tensors)}


def versions(family, folder, power_of_two=False):
    """Three versions of a model in fp32, and the same as checkpoints in FP8."""
    masters, quantised = [], []
    for seed in range(3):
        config, tensors = checkpoint(family, seed, torch.float32)
        masters.append(write(folder / f"master{seed}", config, tensors))
        routers = [name.removesuffix(".weight") for name in tensors if name.endswith(".gate.weight")]
        settings = CONFIG | {"ignored_layers": ["lm_head", *routers]} | ({"scale_fmt": "ue8m0"} if power_of_two else {})
        config |= {"quantization_config": settings}
        quantised.append(write(folder / f"fp8-{seed}", config, quantise_model(tensors, power_of_two)))
    return masters, quantised


def run_program(*words, launcher=()):
    program = os.environ.get("RESHARD") or Path(__file__).parents[2] / "build" / "release" / "reshard"
    return subprocess.run([*launcher, program, *words], capture_output=True, text=True, timeout=120, check=False)


def convert(model, out, *words, to="hf"):
    done = run_program("convert", model, "--to", to, "-o", out, *words)
    assert done.returncode == 0, done.stderr
    return out


def refusal(model, out, *words, to="hf"):
    done = run_program("convert", model, "--to", to, "-o", out, *words)
    assert (done.returncode, list(out.parent.glob(f"{out.name}*"))) == (2, []), done.stderr
    return done.stderr
