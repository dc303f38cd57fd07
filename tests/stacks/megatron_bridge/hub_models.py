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


def without(settings, *names):
    return {name: value for name, value in settings.items() if name not in names}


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
NEMOTRON = without(DECODER, "num_hidden_layers") | dict(
    hybrid_override_pattern="M-*E",
    mamba_num_heads=8,
    mamba_head_dim=6,
    n_groups=2,
    ssm_state_size=10,
    n_routed_experts=4,
    num_experts_per_tok=2,
    moe_intermediate_size=20,
    moe_shared_expert_intermediate_size=28,
)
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
INDEXER = dict(index_n_heads=2, index_head_dim=8, index_topk=16, n_group=1, topk_group=1)
GLM5 = without(DECODER, "head_dim") | LATENT | INDEXER | dict(indexer_rope_interleave=True)
GEMMA4 = dict(
    vocab_size=256,  # Bridge would pad another, and then not load it.
    num_hidden_layers=4,
    layer_types=["sliding_attention", "full_attention"] * 2,
    num_attention_heads=8,
    num_key_value_heads=4,
    head_dim=8,
    global_head_dim=16,
    num_global_key_value_heads=2,
    attention_k_eq_v=True,
    hidden_size_per_layer_input=0,
)
GEMMA4_SMALL = dict(  # As E2B and E4B are.
    attention_k_eq_v=False,
    num_kv_shared_layers=2,
    use_double_wide_mlp=True,
    hidden_size_per_layer_input=6,
    vocab_size_per_layer_input=70,
)
GEMMA4_EXPERTS = dict(enable_moe_block=True, num_experts=4, top_k_experts=2, moe_intermediate_size=20)
TOWER = dict(hidden_size=16, intermediate_size=36, num_hidden_layers=2, num_attention_heads=2, patch_size=2)
GEMMA4_TOWER = TOWER | dict(num_key_value_heads=1, head_dim=12, position_embedding_size=10)
GEMMA4_AUDIO = dict(
    hidden_size=12, num_hidden_layers=2, num_attention_heads=2, subsampling_conv_channels=[8, 5], output_proj_dims=14
)


def with_tower(text, tower, **outer):
    return dict(text_config=DECODER | text, vision_config=tower, tie_word_embeddings=False) | outer


def _copy(tensors, old, new):
    tensors |= {name.replace(old, new): tensor for name, tensor in tensors.items() if name.startswith(old)}


def _add_mtp(tensors, config, prefix, norms, projection):
    """transformers does not build the layers for multi-token prediction, which the hub has."""
    tensors |= {f"{prefix}{name}.weight": torch.empty(config.hidden_size) for name in norms}
    tensors[f"{prefix}{projection}.weight"] = torch.empty(config.hidden_size, 2 * config.hidden_size)


def _add_qwen_mtp(tensors, config):
    for model in "model", "model.language_model":
        _copy(tensors, f"{model}.layers.{config.num_hidden_layers - 1}.", "mtp.layers.0.")
    _add_mtp(tensors, config, "mtp.", ["pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"], "fc")


def _add_nemotron_mtp(tensors, config):
    _copy(tensors, "backbone.layers.2.", "mtp.layers.0.")
    _copy(tensors, "backbone.layers.3.", "mtp.layers.1.")
    _add_mtp(tensors, config, "mtp.layers.0.", ["enorm", "hnorm"], "eh_proj")
    tensors["mtp.layers.1.final_layernorm.weight"] = torch.empty(config.hidden_size)


def _add_glm_mtp(tensors, config):
    prefix = f"model.layers.{config.num_hidden_layers}."
    _copy(tensors, f"model.layers.{config.num_hidden_layers - 1}.", prefix)
    _copy(tensors, "model.layers.0.self_attn.indexer.", f"{prefix}self_attn.indexer.")
    _add_mtp(tensors, config, prefix, ["enorm", "hnorm", "shared_head.norm"], "eh_proj")


def _add_glm_mtp_with_copies(tensors, config):
    _add_glm_mtp(tensors, config)
    _copy(tensors, "model.embed_tokens.", f"model.layers.{config.num_hidden_layers}.embed_tokens.")
    _copy(tensors, "lm_head.", f"model.layers.{config.num_hidden_layers}.shared_head.head.")


def _add_mimo_mtp(tensors, config):
    prefix = "model.mtp_layers.0."
    _copy(tensors, f"model.layers.{config.num_hidden_layers - 1}.", prefix)
    _add_mtp(tensors, config, prefix, ["token_layernorm", "hidden_layernorm", "final_layernorm"], "input_proj")


def _transpose_experts(tensors, config):
    tensors |= {name: tensor.mT for name, tensor in tensors.items() if ".experts." in name}


def _name_siglip(tensors, config):
    for name in [name for name in tensors if name.startswith("vision_tower.") and ".vision_model." not in name]:
        tensors[name.replace("vision_tower.", "vision_tower.vision_model.")] = tensors.pop(name)


def _add_unused_keys(tensors, config):
    """Google stores keys and values for the layers that take them from an earlier one, and Bridge wants them."""
    for layer in range(config.num_hidden_layers - config.num_kv_shared_layers, config.num_hidden_layers):
        for module in "k_proj", "v_proj", "k_norm":
            name = f"model.language_model.layers.{{}}.self_attn.{module}.weight"
            tensors[name.format(layer)] = tensors[name.format(layer % 2)]


def _make_mimo(folder):
    """transformers lacks MiMo. Its makers derive it from Qwen2, in files beside the weights."""
    code = "import transformers\nclass MiMoConfig(transformers.Qwen2Config):\n    model_type = 'mimo'\n"
    (folder / "configuration_mimo.py").write_text(code)
    auto_map = dict(AutoConfig="configuration_mimo.MiMoConfig", AutoModelForCausalLM="modeling_mimo.MiMoForCausalLM")
    edit_config(folder, model_type="mimo", architectures=["MiMoForCausalLM"], auto_map=auto_map)


def _flatten_config(folder):
    """As Qwen publishes it."""
    config = json.loads((folder / "config.json").read_text())
    flat = without(config["text_config"] | config, "text_config", "dtype") | dict(torch_dtype="bfloat16")
    (folder / "config.json").write_text(json.dumps(flat))


def _give_global_heads_once(folder):
    """As Google publishes it."""
    text = without(json.loads((folder / "config.json").read_text())["text_config"], "per_layer_config")
    edit_config(folder, text_config=text | {key: GEMMA4[key] for key in GEMMA4 if "global" in key})


def edit_config(folder, **values):
    path = Path(folder, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | values, indent=2))


class Model(NamedTuple):
    architecture: str
    config: dict
    publish: Callable | None = None  # Edits the tensors where save_pretrained does not write the published ones.
    stacked: bool = False  # Whether the experts are published as transformers holds them.
    finish: Callable | None = None  # Edits the folder.
    settings: dict = {}  # noqa: RUF012  Megatron's, where Bridge's own would leave a part out.


MODELS = {
    "qwen3_5_text": Model(  # TP cuts its one group of heads.
        "Qwen3_5ForCausalLM", DECODER | DELTA_NET | dict(num_key_value_heads=1, tie_word_embeddings=True)
    ),
    "qwen3_5_moe_text": Model("Qwen3_5MoeForCausalLM", DECODER | DELTA_NET | QWEN3_5_EXPERTS),
    "qwen3_5": Model(
        "Qwen3_5ForConditionalGeneration",
        with_tower(DELTA_NET | dict(mtp_num_hidden_layers=1), QWEN3_TOWER, **QWEN_TOKENS),
        _add_qwen_mtp,
    ),
    "qwen3_5_moe": Model(
        "Qwen3_5MoeForConditionalGeneration",
        with_tower(DELTA_NET | QWEN3_5_EXPERTS | dict(mtp_num_hidden_layers=1), QWEN3_TOWER, **QWEN_TOKENS),
        _add_qwen_mtp,
        stacked=True,
    ),
    "qwen3_next": Model(
        "Qwen3NextForCausalLM",
        DECODER | without(DELTA_NET, "rope_parameters") | QWEN3_5_EXPERTS,
        _add_qwen_mtp,
        settings=dict(mtp_num_layers=1),
    ),
    "nemotron_h": Model("NemotronHForCausalLM", NEMOTRON),
    "nemotron_h_latent": Model(
        "NemotronHForCausalLM",
        NEMOTRON | dict(moe_latent_size=14, num_nextn_predict_layers=1, mtp_hybrid_override_pattern="*E"),
        _add_nemotron_mtp,
    ),
    "gpt_oss": Model("GptOssForCausalLM", DECODER | dict(num_local_experts=4, num_experts_per_tok=2)),
    "glm4_moe_lite": Model(
        "Glm4MoeLiteForCausalLM",
        without(DECODER, "head_dim") | LATENT | dict(num_nextn_predict_layers=1),
        _add_glm_mtp_with_copies,
    ),
    "qwen3_vl": Model(
        "Qwen3VLForConditionalGeneration",
        with_tower(
            dict(num_hidden_layers=4, rope_parameters=ROTARY),
            QWEN3_TOWER | dict(deepstack_visual_indexes=[0, 1]),
            **QWEN_TOKENS,
        )
        | dict(tie_word_embeddings=True),
    ),
    "qwen3_vl_moe": Model(
        "Qwen3VLMoeForConditionalGeneration",
        with_tower(
            EXPERTS | dict(rope_parameters=ROTARY, norm_topk_prob=True),
            QWEN3_TOWER | dict(deepstack_visual_indexes=[1]),
        ),
        _transpose_experts,
        stacked=True,
    ),
    "qwen2_5_vl": Model(
        "Qwen2_5_VLForConditionalGeneration",
        with_tower(dict(head_dim=6, rope_parameters=ROTARY | dict(mrope_section=[1, 1, 1])), QWEN_TOWER, **QWEN_TOKENS),
        finish=_flatten_config,
    ),
    "glm_moe_dsa": Model("GlmMoeDsaForCausalLM", GLM5 | dict(mlp_layer_types=["dense", "sparse"])),
    "glm_moe_dsa_shared": Model(
        "GlmMoeDsaForCausalLM",
        GLM5 | dict(num_hidden_layers=4, indexer_types=["full", "shared"] * 2, num_nextn_predict_layers=1),
        _add_glm_mtp,
        settings=dict(mtp_num_layers=1),
    ),
    "deepseek_v32": Model("DeepseekV32ForCausalLM", without(DECODER, "head_dim") | LATENT | INDEXER),
    "mimo": Model("Qwen2ForCausalLM", DECODER | dict(num_nextn_predict_layers=1), _add_mimo_mtp, finish=_make_mimo),
    "gemma3_text": Model("Gemma3ForCausalLM", DECODER),
    "gemma3": Model(
        "Gemma3ForConditionalGeneration",
        with_tower({}, TOWER | dict(image_size=8, vision_use_head=False), mm_tokens_per_image=4)
        | dict(tie_word_embeddings=True),
        _name_siglip,
    ),
    "gemma4_text": Model("Gemma4ForCausalLM", DECODER | GEMMA4),
    "gemma4_small": Model(
        "Gemma4ForConditionalGeneration",
        with_tower(GEMMA4 | GEMMA4_SMALL, GEMMA4_TOWER | dict(use_clipped_linears=True), audio_config=GEMMA4_AUDIO)
        | dict(tie_word_embeddings=True),
        _add_unused_keys,
    ),
    "gemma4_moe": Model(
        "Gemma4ForConditionalGeneration",
        with_tower(GEMMA4 | GEMMA4_EXPERTS, GEMMA4_TOWER | dict(standardize=True), tie_word_embeddings=True),
        finish=_give_global_heads_once,
    ),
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
    for name in tensors:
        if copy := re.fullmatch(r"model\.layers\.\d+\.(embed_tokens|shared_head\.head)\.weight", name):
            tensors[name] = tensors[
                "model.embed_tokens.weight" if copy[1] == "embed_tokens" else "lm_head.weight"
            ].clone()
    path.unlink()  # It is still mapped.
    save_file(tensors, path, dict(format="pt"))
    if model.finish:
        model.finish(Path(folder))
    return tensors
