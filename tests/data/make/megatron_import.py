"""Fills an unsharded GPTModel from a Hugging Face checkpoint, and checks that it computes the same logits."""

import re
from typing import Any

import torch
import transformers

from common import Tensors, model_folder, read_weights

# Rewrites that, applied in order, turn a Megatron name into a hub name. Fused names are left to `hub_value`.
RENAMES = [
    (r"^embedding\.word_embeddings", "model.embed_tokens"),
    (r"^output_layer", "lm_head"),
    (r"^decoder\.final_layernorm", "model.norm"),
    (r"^decoder", "model"),
    (r"pre_mlp_layernorm", "post_attention_layernorm"),
    (r"self_attention", "self_attn"),
    (r"linear_proj", "o_proj"),
    (r"linear_q_proj", "q_proj"),
    (r"linear_q_down_proj", "q_a_proj"),
    (r"linear_kv_down_proj", "kv_a_proj_with_mqa"),
    (r"linear_(q|kv)_up_proj", r"\1_b_proj"),
    (r"local_experts\.", ""),
    (r"router\.expert_bias", "gate.e_score_correction_bias"),
    (r"router", "gate"),
    (r"shared_experts\.gate_weight", "shared_expert_gate.weight"),
]


def weights_of(chunk: Any) -> dict[str, torch.Tensor]:
    """The chunk's live tensors. A tied head that borrows the embedding has the value None, and is left out."""
    state = chunk.state_dict()
    return {name: tensor for name, tensor in state.items() if tensor is not None and "_extra_state" not in name}


def hub_value(name: str, hub: Tensors, config: Any, mixtral: bool) -> torch.Tensor:
    if found := re.fullmatch(r"mtp\.layers\.(\d+)\.(?:mtp_model_layer\.|transformer_layer\.)?(.*)", name):
        within = found[2].replace("final_layernorm", "shared_head.norm")
        name = f"decoder.layers.{config.num_layers + int(found[1])}.{within}"
    for pattern, replacement in RENAMES:
        name = re.sub(pattern, replacement, name)
    name = re.sub(r"\.(q|k|kv)_layernorm", r".\1_a_layernorm" if config.multi_latent_attention else r".\1_norm", name)
    if config.moe_shared_expert_gate:
        name = name.replace("shared_experts", "shared_expert")
    gate, up, down = "gate_proj", "up_proj", "down_proj"
    if mixtral:
        name = name.replace(".mlp.", ".block_sparse_moe.")
        gate, up, down = "w1", "w3", "w2"

    if "linear_qkv" in name:
        q, k, v = (hub[name.replace("linear_qkv", f"{x}_proj")].chunk(config.num_query_groups) for x in "qkv")
        return torch.cat([rows for group in zip(q, k, v, strict=True) for rows in group])
    if "linear_fc1" in name:
        return torch.cat([hub[name.replace("linear_fc1", half)] for half in (gate, up)])
    return hub[name.replace("linear_fc2", down)]


def fill(gpt: Any, model: str) -> None:
    hub = read_weights(model)
    mixtral = any("block_sparse_moe" in name for name in hub)
    for name, tensor in weights_of(gpt).items():
        value = hub_value(name, hub, gpt.config, mixtral)
        if name.startswith(("embedding", "output_layer")):
            tensor.zero_()[: len(value)] = value
        else:
            tensor.copy_(value)


@torch.no_grad()
def check_logits(gpt: Any, model: str) -> None:
    """Raises unless the F32 model `gpt` agrees with transformers."""
    reference = transformers.AutoModelForCausalLM.from_pretrained(
        model_folder(model), dtype=torch.float32, experts_implementation="eager"
    )
    vocabulary, length = reference.config.vocab_size, 64
    tokens = torch.randint(vocabulary, (1, length), generator=torch.Generator().manual_seed(0))
    positions = torch.arange(length)
    future = positions[None, :] > positions[:, None]
    logits = gpt(tokens, positions[None], future[None, None])
    torch.testing.assert_close(logits[..., :vocabulary], reference(tokens).logits, atol=1e-4, rtol=1e-4)
