"""Tiny models with random weights, in the form in which their makers publish them.

Sizes differ from each other where they can, so that a wrong axis or a wrong key of the config shows.
"""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from safetensors.torch import load_file, save_file

DECODER = dict(
    vocab_size=90,
    hidden_size=24,
    intermediate_size=40,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=16,
    max_position_embeddings=256,
)
EXPERTS = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=20)
ROTARY = dict(rope_type="default", rope_theta=1e6, mrope_section=[4, 2, 2])
DELTA_NET = dict(
    layer_types=["linear_attention", "full_attention"],
    linear_num_key_heads=2,
    linear_num_value_heads=6,
    linear_key_head_dim=8,
    linear_value_head_dim=4,
    rope_parameters=ROTARY | dict(partial_rotary_factor=1.0),
)
QWEN3_5_EXPERTS = EXPERTS | dict(shared_expert_intermediate_size=28)
QWEN_TOKENS = dict(image_token_id=89, video_token_id=88, vision_start_token_id=87, vision_end_token_id=86)
QWEN_TOWER = dict(depth=2, hidden_size=16, num_heads=4, intermediate_size=36, out_hidden_size=24, patch_size=2)
QWEN3_TOWER = QWEN_TOWER | dict(num_position_embeddings=9)
MAMBA = dict(mamba_num_heads=8, mamba_head_dim=6, n_groups=2, ssm_state_size=10)
LATENT = dict(
    num_key_value_heads=4,
    q_lora_rank=28,
    kv_lora_rank=12,
    qk_nope_head_dim=6,
    qk_rope_head_dim=4,
    v_head_dim=14,
    n_routed_experts=4,
    num_experts_per_tok=2,
    moe_intermediate_size=20,
    first_k_dense_replace=1,
    num_nextn_predict_layers=0,
)


def without(settings, *names):
    return {name: value for name, value in settings.items() if name not in names}


def with_tower(text, tower, **outer):
    return dict(text_config=DECODER | text, vision_config=tower, tie_word_embeddings=False) | outer


def _add_qwen3_5_mtp(tensors, config):
    """transformers does not build the layers for multi-token prediction, which the hub has."""
    layer, hidden = f"model.language_model.layers.{config.num_hidden_layers - 1}.", config.hidden_size
    tensors |= {name.replace(layer, "mtp.layers.0."): tensor for name, tensor in tensors.items() if layer in name}
    for name in "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm":
        tensors[f"mtp.{name}.weight"] = torch.empty(hidden)
    tensors["mtp.fc.weight"] = torch.empty(hidden, 2 * hidden)


class Model(NamedTuple):
    architecture: str
    config: dict
    publish: Callable | None = None  # Edits the tensors where save_pretrained does not write the published ones.
    stacked: bool = False  # Whether the experts are published as transformers holds them.


MODELS = {
    "qwen3_5_text": Model("Qwen3_5ForCausalLM", DECODER | DELTA_NET),
    "qwen3_5_moe_text": Model("Qwen3_5MoeForCausalLM", DECODER | DELTA_NET | QWEN3_5_EXPERTS),
    "qwen3_5": Model(
        "Qwen3_5ForConditionalGeneration",
        with_tower(DELTA_NET | dict(mtp_num_hidden_layers=1), QWEN3_TOWER, **QWEN_TOKENS),
        _add_qwen3_5_mtp,
    ),
    "qwen3_5_moe": Model(
        "Qwen3_5MoeForConditionalGeneration",
        with_tower(DELTA_NET | QWEN3_5_EXPERTS, QWEN3_TOWER, **QWEN_TOKENS),
        stacked=True,
    ),
    "qwen3_next": Model("Qwen3NextForCausalLM", DECODER | DELTA_NET | QWEN3_5_EXPERTS),
    "nemotron_h": Model(
        "NemotronHForCausalLM",
        without(DECODER, "num_hidden_layers")
        | MAMBA
        | dict(hybrid_override_pattern="M-*E", n_routed_experts=4, num_experts_per_tok=2, moe_intermediate_size=20)
        | dict(moe_shared_expert_intermediate_size=28),
    ),
    "gpt_oss": Model("GptOssForCausalLM", DECODER | dict(num_local_experts=4, num_experts_per_tok=2)),
    "glm4_moe_lite": Model("Glm4MoeLiteForCausalLM", without(DECODER, "head_dim") | LATENT),
}


def _random_like(name, tensor):
    if name.endswith("e_score_correction_bias"):
        return torch.randn(tensor.shape)
    if re.search("norm", name):  # Megatron holds some of these less 1, and that must lose nothing.
        return (torch.randint(64, 192, tensor.shape) / 128).bfloat16()
    return (torch.randn(tensor.shape) / 4).bfloat16()


def write(model, folder, seed=0):
    """Returns the tensors that it has written."""
    kind = getattr(transformers, model.architecture)
    config = kind.config_class(**json.loads(json.dumps(model.config)))
    kind._from_config(config, dtype=torch.bfloat16).save_pretrained(folder, save_original_format=not model.stacked)
    path = Path(folder, "model.safetensors")
    tensors = load_file(path)
    if model.publish:
        model.publish(tensors, config.get_text_config())
    torch.manual_seed(seed)
    tensors = {name: _random_like(name, tensor) for name, tensor in sorted(tensors.items())}
    path.unlink()  # It is still mapped.
    save_file(tensors, path, dict(format="pt"))
    return tensors
