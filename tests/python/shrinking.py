"""Tiny models of any architecture of transformers, made by cutting down the sizes in its default config."""

import copy
import re

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

ARCHITECTURES = sorted(
    {*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values(), *MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.values()}
)
HIDDEN, LAYERS, MOST_ELEMENTS = 32, 4, 4_000_000

# The first pattern that matches a whole key gives its value. None stands for the width of an expert.
SIZES = {
    r"(moe|expert)_(intermediate|ffn_hidden)_size|expert_dim": None,
    r".*shared.*(intermediate_size|ffn_dim)": 40,
    r".*(intermediate_size|intermediate_dim|ffn_dim|ffn_hidden_size|mlp_dim)(_mlp)?|d_ff|d_inner|n_inner|dff": 48,
    r"feed_forward_size|dim_ff": 48,
    r"hidden_size_per_layer_input|laurel_rank|o_lora_rank|(mamba_d_|ssm_)?state(_size)?": 8,
    r"mamba_(n|num)_heads|linear_(key|value)_head_dim|mamba_d_head": 8,
    r"mamba_d_ssm": 2 * HIDDEN,
    r"qk_rope_head_dim|rotary_dim|mamba_dt_rank|mm_tokens_per_image|linear_num_value_heads": 4,
    r"qk_head_dim": 12,
    r".*head_dim|d_kv|d_head|head_size|kv_channels|dim_head": 8,
    r".*_lora_rank|num_position_embeddings|position_embedding_size": 16,
    r".*hidden_(size|dim)|d_model|n_embd|.*emb(ed|edding)?_(dim|size)|dim|d_embed|lru_width": HIDDEN,
    r"word_embed_proj_dim|project(ion|or_input|or_output)_dim|vision_output_dim|output_proj_dims": HIDDEN,
    r".*(key_value|kv|key)_heads|index_n_heads|o_groups|.*experts_per_tok(en)?|moe_(k|top_?k)|top_k_experts": 2,
    r"zero_expert_num|patch_size": 2,
    r".*(attention|num|n)_heads?|(moe_)?num_(local_)?experts|n_routed_experts": 4,
    r"(mamba_)?n_groups?|topk_group|first_k_dense_replace|num_dense_layers": 1,
    r"num_kv_shared_layers": 0,
    r".*vocab_size(_per_layer_input)?|max_position_embeddings|n_positions": 64,
    r"image_size|mm_posemb_size|max_(img|image)_size": 8,
    r"(output|base|latent|post_conv_.*|nemo_conv)_channels|.*_out_channel|hidden_size_global": HIDDEN,
    r"num_embeddings|codebook_size|encoder_hash_byte_group_vocab|ngram_vocab_size_base|num_centroids": 64,
}
DROPPED = ("per_layer_config", "_name_or_path", "output_attentions")
DEPTH = r"(num_hidden|num|n|(num_)?(en|de)coder)_layers?|depth"

_EXPERTS = {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 24}
_INDEXER = {f"indexer_{key}": size for key, size in dict(n_heads=2, kv_heads=1, head_dim=8, budget=8).items()}
_INDEXER["indexer_compress_ratio"] = 2
_MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 2]}}
_COMPASS = {"rope_parameters": {"full_attention": _MROPE["rope_parameters"]}}
_SMALL = {"hidden_size": HIDDEN, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": 64, "head_dim": 8}
_ASSISTANT = {"text_config": _SMALL | {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}}
# By model_type: what a default config lacks, or what must follow the sizes above.
NEEDS = {
    "chameleon": {"vocabulary_map": {"<image>": 2}},
    "cohere_compass": {"text_config": _COMPASS},
    "cohere_compass_text": _COMPASS,
    "cosmos3_edge": {"text_config": _MROPE},
    "dbrx": {"attn_config": {"rope_theta": 1e4}},
    "deepseek_ocr2": {
        "text_config": {"mlp_layer_types": ["dense", *["sparse"] * (LAYERS - 1)]},
        "vision_config": {"sam_config": {"downsample_channels": [HIDDEN, HIDDEN]}},
    },
    "diffusion_gemma": {"text_config": _EXPERTS, "vision_config": _SMALL | {"position_embedding_size": 16}},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "emu3": {"vocabulary_map": {"<image>": 2, "<|extra_200|>": 3}, "vq_config": {"channel_multiplier": [1, 1]}},
    "ernie4_5_vl_moe": {"text_config": _MROPE | {"moe_intermediate_size": [24, 8]}},
    "florence2": {"vision_config": {"embed_dim": [8, 16, 32, 32], "depths": [1] * 4}},
    "gemma4_assistant": _ASSISTANT,
    "gemma4_unified_assistant": _ASSISTANT,
    "glm5_next": {"text_config": {"num_key_value_heads": 4}},
    "granite4_vision": {
        "text_config": {"model_type": "granite4_vision_text"},
        "downsample_rate": "1/2",
        "deepstack_layer_map": [[-1, 0]],
    },
    "hunyuan_v1_dense": {"head_dim": 8},
    "hunyuan_v1_moe": {"head_dim": 8, "num_experts": 4},
    "hunyuan_vl": {"text_config": {"head_dim": 8}},
    "inkling_mm_model": {"vision_config": {"n_layers": 3, "num_channels": 1}},  # Fewer layers would need SciPy.
    "janus": {"vq_config": {"channel_multiplier": [1, 1]}},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * (LAYERS // 2)},
    "mamba2": {"num_heads": 8},
    "ministral": {"head_dim": 8},
    "nemotron": {"num_key_value_heads": 2},
    "qwen4_exp": {"text_config": _INDEXER},
    "qwen4_exp_text": _INDEXER,
    "reformer": {"is_decoder": True, "axial_pos_embds_dim": [16, 16], "axial_pos_shape": [8, 8]},
    "zaya": {"num_experts_per_tok": 1},
}
FLATTENED = ("CLIPVisionModel", "SiglipVisionModel", "Siglip2VisionModel")


def shrunk(settings, expert_width, layers=LAYERS):
    depths = {value for key, value in settings.items() if re.fullmatch(DEPTH, key) and isinstance(value, int)}
    has_experts = any(re.search("num_(local_)?experts", key) and value for key, value in settings.items())
    are_experts_plain = has_experts and not any(re.fullmatch(next(iter(SIZES)), key) for key in settings)

    def value_of(key, value):
        if isinstance(value, dict):
            is_text = re.search("text|llm|language|decoder|thinker", key)
            is_config = key.endswith("config") or "model_type" in value
            return shrunk(value, expert_width, layers if is_text else 1) if is_config else value
        if isinstance(value, list) and len(value) in depths and not key.endswith("token_id"):
            # One for each layer. Every kind of layer stays.
            kinds = [one for place, one in enumerate(value) if one not in value[:place]]
            return [value_of(key, kinds[min(layer, len(kinds) - 1)]) for layer in range(layers)]
        if type(value) is not int or value <= 0:
            return value
        if re.fullmatch(DEPTH, key):
            return layers
        if re.fullmatch("(pad|bos|eos)_token_id", key):
            return 1
        if key == "intermediate_size" and are_experts_plain:
            return expert_width
        size = next((size for pattern, size in SIZES.items() if re.fullmatch(pattern, key)), value)
        return expert_width if size is None else size

    return {key: value_of(key, value) for key, value in settings.items() if key not in DROPPED}


def merged(settings, changes):
    nested = {key: merged(settings.get(key) or {}, one) for key, one in changes.items() if key.endswith("_config")}
    return settings | changes | nested


def config_of(name, expert_width=24, **changes):
    """For the class of this name. Experts are square at the widths HIDDEN / 2, gate with up, and HIDDEN."""
    kind = getattr(transformers, name).config_class
    settings = merged(shrunk(kind().to_dict(), expert_width), copy.deepcopy(NEEDS.get(kind.model_type, {})))
    return kind.from_dict(merged(settings, changes) | {"architectures": [name]})


def build(name, config, seed=0, dtype=torch.bfloat16):
    """No two elements are likely to be equal, not even in norms and buffers."""
    kind = getattr(transformers, name)
    with torch.device("meta"):
        size = sum(tensor.numel() for tensor in kind._from_config(copy.deepcopy(config)).state_dict().values())
    if size > MOST_ELEMENTS:
        raise MemoryError(f"it still has {size} elements")
    model = kind._from_config(copy.deepcopy(config), dtype=dtype)
    generator = torch.Generator().manual_seed(seed)
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor.copy_(torch.randn(tensor.shape, generator=generator) / 4)
    return model


def published_name(model_type, saved):
    """save_pretrained undoes some renames too widely, and others not at all. These are what vLLM loads."""
    if model_type in ("kimi_linear", "minimax_m3_vl"):
        return re.sub(r"block_sparse_moe(?=\.(gate_proj|up_proj|down_proj|fc1|fc2)\.)", "mlp", saved)
    if model_type == "hyperclovax_vision_v2":
        return re.sub(r"^model\.language_model\.(?!lm_head)", r"\g<0>model.", saved)
    return saved


def save_as_published(model, folder):
    """What save_pretrained writes, but for the known cases in which the hub has, and engines load, another form."""
    model.save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    # transformers 5 has dropped a level from the vision towers of CLIP and SigLIP, and does not put it back.
    first = "embeddings.patch_embedding.weight"
    for path, module in model.named_modules():
        if type(module).__name__ in FLATTENED:
            saved = next(name for name, one in tensors.items() if torch.equal(one, module.get_parameter(first)))
            if (tower := saved.removesuffix(first)).count("vision_model") == path.count("vision_model"):
                tensors = {re.sub(f"^{tower}", f"{tower}vision_model.", name): one for name, one in tensors.items()}
    # It reads Qwen3-VL's experts either way round, and saves them as it holds them.
    if model.config.model_type == "qwen3_vl_moe":
        held = model.state_dict()
        tensors |= {name: held[name].mT.contiguous() for name in tensors if ".experts." in name}
    tensors = {published_name(model.config.model_type, name): one for name, one in tensors.items()}
    # It cuts this convolution into three equal parts, though the values have more channels.
    if model.config.model_type == "olmo_hybrid":
        keys = model.config.linear_num_key_heads * model.config.linear_key_head_dim
        for name, whole in model.state_dict().items():
            for part, one in zip("qkv", whole.tensor_split([keys, 2 * keys]), strict=True) if "conv1d" in name else ():
                tensors[name.replace("conv1d", f"{part}_conv1d")] = one.clone()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return tensors


def with_language_model(whole, text):
    """Gives a multimodal model the weights of one that has only its language model."""
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.lm_head.load_state_dict(text.lm_head.state_dict())
    return whole
