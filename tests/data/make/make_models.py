"""Writes the models that belong to the installed major version of transformers. Run it under 4 and under 5."""

import sys
import zlib
from typing import Any

import torch
import transformers

from common import MODELS

# Name: major version of transformers, model type, config. Head counts and MLP widths divide by 4, so that every
# model can be cut; vocabularies are prime, so that every cut of them is uneven or padded.
# fmt: off
RECIPES: dict[str, tuple[int, str, dict[str, Any]]] = {
    "llama": (5, "llama", dict(
        vocab_size=157, hidden_size=32, intermediate_size=56, num_hidden_layers=4, num_attention_heads=8,
        num_key_value_heads=2, attention_bias=True, mlp_bias=True)),
    "qwen2": (4, "qwen2", dict(
        vocab_size=307, hidden_size=24, intermediate_size=44, num_hidden_layers=4, num_attention_heads=4,
        num_key_value_heads=2, tie_word_embeddings=True)),
    "qwen3": (5, "qwen3", dict(
        vocab_size=139, hidden_size=20, intermediate_size=28, num_hidden_layers=6, num_attention_heads=8,
        num_key_value_heads=4, head_dim=6)),
    "qwen3_moe": (5, "qwen3_moe", dict(
        vocab_size=131, hidden_size=22, intermediate_size=40, num_hidden_layers=4, num_attention_heads=8,
        num_key_value_heads=2, head_dim=4, num_experts=6, num_experts_per_tok=2, moe_intermediate_size=12,
        norm_topk_prob=True, mlp_only_layers=[1])),
    "mixtral": (4, "mixtral", dict(
        vocab_size=67, hidden_size=16, intermediate_size=20, num_hidden_layers=2, num_attention_heads=4,
        num_key_value_heads=2, num_local_experts=4, num_experts_per_tok=2)),
    "deepseek_v3": (4, "deepseek_v3", dict(
        vocab_size=149, hidden_size=26, intermediate_size=44, num_hidden_layers=3, num_attention_heads=4,
        num_key_value_heads=4, q_lora_rank=20, kv_lora_rank=12, qk_nope_head_dim=6, qk_rope_head_dim=4, v_head_dim=8,
        first_k_dense_replace=1, n_routed_experts=8, n_shared_experts=1, num_experts_per_tok=2, n_group=2,
        topk_group=1, moe_intermediate_size=12, moe_layer_freq=1, scoring_func="sigmoid", topk_method="noaux_tc")),
    "deepseek_v3_lite": (5, "deepseek_v3", dict(
        vocab_size=101, hidden_size=18, intermediate_size=36, num_hidden_layers=3, num_attention_heads=4,
        num_key_value_heads=4, q_lora_rank=None, kv_lora_rank=16, qk_nope_head_dim=6, qk_rope_head_dim=4, v_head_dim=5,
        first_k_dense_replace=1, n_routed_experts=4, n_shared_experts=2, num_experts_per_tok=2, n_group=1,
        topk_group=1, moe_intermediate_size=12)),
    "mistral": (5, "mistral", dict(
        vocab_size=83, hidden_size=12, intermediate_size=20, num_hidden_layers=2, num_attention_heads=4,
        num_key_value_heads=2, head_dim=4)),
    "qwen2_moe": (5, "qwen2_moe", dict(
        vocab_size=89, hidden_size=16, intermediate_size=28, num_hidden_layers=2, num_attention_heads=4,
        num_key_value_heads=2, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=12,
        shared_expert_intermediate_size=20, decoder_sparse_step=2)),
    "glm4_moe": (5, "glm4_moe", dict(
        vocab_size=97, hidden_size=14, intermediate_size=28, num_hidden_layers=2, num_attention_heads=4,
        num_key_value_heads=2, head_dim=8, attention_bias=True, use_qk_norm=True, n_routed_experts=4,
        num_experts_per_tok=2, moe_intermediate_size=12, routed_scaling_factor=2.5)),
}
# fmt: on


def write_model(name: str, model_type: str, fields: dict[str, Any]) -> None:
    config = transformers.AutoConfig.for_model(model_type, max_position_embeddings=64, **fields)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)  # type: ignore[no-untyped-call, unused-ignore]
    random = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    for key, tensor in model.state_dict(keep_vars=True).items():
        centre = 1.0 if key.endswith("norm.weight") else 0.0
        values = centre + 0.2 * torch.randn(tensor.shape, generator=random)
        tensor.data = values if key.endswith("e_score_correction_bias") else values.bfloat16()
    model.save_pretrained(MODELS / name)
    (MODELS / name / "generation_config.json").unlink(missing_ok=True)


def main() -> None:
    for name, (major, model_type, fields) in RECIPES.items():
        if transformers.__version__.startswith(f"{major}.") and name in (sys.argv[1:] or RECIPES):
            write_model(name, model_type, fields)


if __name__ == "__main__":
    main()
