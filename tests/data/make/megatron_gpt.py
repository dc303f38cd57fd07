"""Builds Megatron-Core's GPTModel, with the local layer spec, for a Hugging Face config."""

from collections.abc import Mapping
from typing import Any

import megatron_host

# isort: split
import torch
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec, get_gpt_mtp_block_spec
from megatron.core.transformer import MLATransformerConfig, TransformerConfig

from common import Case, read_config, read_weights, version4_fields
from megatron_import import weights_of


def attention_settings(hf: Mapping[str, Any]) -> dict[str, Any]:
    if "kv_lora_rank" in hf:
        return dict(
            q_lora_rank=hf["q_lora_rank"],
            kv_lora_rank=hf["kv_lora_rank"],
            qk_head_dim=hf["qk_nope_head_dim"],
            qk_pos_emb_head_dim=hf["qk_rope_head_dim"],
            v_head_dim=hf["v_head_dim"],
            kv_channels=hf["v_head_dim"],
            qk_layernorm=True,
            rope_type="rope",
            rotary_base=hf["rope_theta"],
        )
    return dict(
        num_query_groups=hf["num_key_value_heads"],
        kv_channels=hf.get("head_dim"),
        qk_layernorm=hf["model_type"].startswith("qwen3") or hf.get("use_qk_norm", False),
        add_qkv_bias=hf["model_type"].startswith("qwen2") or hf.get("attention_bias", False),
    )


def expert_settings(hf: Mapping[str, Any]) -> dict[str, Any]:
    experts = hf.get("n_routed_experts") or hf.get("num_experts") or hf.get("num_local_experts")
    if not experts:
        return {}
    dense = {*hf.get("mlp_only_layers", ()), *range(hf.get("first_k_dense_replace", 0))}
    dense |= {layer for layer in range(hf["num_hidden_layers"]) if (layer + 1) % hf.get("decoder_sparse_step", 1)}
    settings = dict(
        num_moe_experts=experts,
        moe_layer_freq=[int(layer not in dense) for layer in range(hf["num_hidden_layers"])],
        moe_ffn_hidden_size=hf.get("moe_intermediate_size") or hf["intermediate_size"],
        moe_router_topk=hf["num_experts_per_tok"],
        moe_router_load_balancing_type="none",
        moe_token_dispatcher_type="allgather",
    )
    if hf["model_type"] == "qwen2_moe":
        settings.update(
            moe_shared_expert_intermediate_size=hf["shared_expert_intermediate_size"],
            moe_shared_expert_gate=True,
            moe_router_pre_softmax=not hf["norm_topk_prob"],
        )
    if "n_shared_experts" in hf:
        settings.update(
            moe_shared_expert_intermediate_size=hf["moe_intermediate_size"] * hf["n_shared_experts"] or None,
            moe_router_enable_expert_bias=True,
            moe_router_score_function="sigmoid",
            moe_router_topk_scaling_factor=hf["routed_scaling_factor"],
            moe_router_num_groups=hf["n_group"],
            moe_router_group_topk=hf["topk_group"],
        )
    return settings


def parallel_sizes(case: Case) -> dict[str, Any]:
    return dict(
        tensor_model_parallel_size=case.size("tp"),
        pipeline_model_parallel_size=case.size("pp"),
        virtual_pipeline_model_parallel_size=case.get("vpp"),
        expert_model_parallel_size=case.size("ep"),
        expert_tensor_parallel_size=case.get("etp"),
    )


def transformer_config(hf: Mapping[str, Any], case: Case, dtype: torch.dtype, changes: Mapping[str, Any]) -> Any:
    kind = MLATransformerConfig if "kv_lora_rank" in hf else TransformerConfig
    settings = dict(
        num_layers=hf["num_hidden_layers"],
        hidden_size=hf["hidden_size"],
        ffn_hidden_size=hf["intermediate_size"],
        num_attention_heads=hf["num_attention_heads"],
        normalization="RMSNorm",
        layernorm_epsilon=hf["rms_norm_eps"],
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        add_bias_linear=hf.get("mlp_bias", False),
        num_layers_in_first_pipeline_stage=case.get("first"),
        num_layers_in_last_pipeline_stage=case.get("last"),
        mtp_num_layers=sum(name.endswith(".eh_proj.weight") for name in read_weights(case.model)) or None,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        transformer_impl="local",
        use_cpu_initialization=True,
        **attention_settings(hf),
        **expert_settings(hf),
        **parallel_sizes(case),
    )
    return kind(**{**settings, **changes})


def padded_vocabulary(size: int, tp: int) -> int:
    from megatron.training.vocab_utils import calculate_padded_vocab_size  # Older releases lack this package.

    return int(calculate_padded_vocab_size(size, 128, tp, logging_enabled=False))


def build(case: Case, dtype: torch.dtype, vocabulary: int | None = None, **changes: Any) -> list[Any]:
    """This rank's chunks, one for each virtual stage, with NaN for every weight. `changes` go to the config."""
    if not parallel_state.model_parallel_is_initialized():
        parallel_state.initialize_model_parallel(**parallel_sizes(case))
    hf = read_config(case.model)
    hf |= version4_fields(hf)
    config = transformer_config(hf, case, dtype, changes)
    chunks = []
    for index in range(case.size("vpp")):
        stage = index if case.get("vpp") else None
        block = get_gpt_decoder_block_spec(
            config, use_transformer_engine=False, normalization="RMSNorm", vp_stage=stage
        )
        if config.multi_latent_attention:
            megatron_host.adapt_latent_attention(block)
        chunk = GPTModel(
            config,
            block,
            vocab_size=vocabulary or padded_vocabulary(hf["vocab_size"], case.size("tp")),
            max_sequence_length=hf["max_position_embeddings"],
            position_embedding_type="rope",
            rotary_base=hf["rope_theta"],
            rotary_percent=hf.get("rope_parameters", {}).get("partial_rotary_factor", 1.0),
            share_embeddings_and_output_weights=hf["tie_word_embeddings"],
            pre_process=parallel_state.is_pipeline_first_stage(ignore_virtual=False, vp_stage=stage),
            post_process=parallel_state.is_pipeline_last_stage(ignore_virtual=False, vp_stage=stage),
            mtp_block_spec=get_gpt_mtp_block_spec(config, block, use_transformer_engine=False, vp_stage=stage),
            vp_stage=stage,
        ).to(dtype)
        for tensor in weights_of(chunk).values():
            tensor.fill_(torch.nan)
        chunks.append(chunk.eval())
    return chunks
