"""What transformers' conversions do not tell, or tell wrongly, of the published checkpoints that engines load.

The keys are transformers' own: model types, or the names of classes. `backends/models/hub/README.md` describes rules.
"""

from typing import Any

Data = Any  # Whatever JSON can hold.

# Engines load these experts both stacked and separate, and both forms are published.
_EITHER_FORM = ("qwen3_5_moe_text", "qwen4_exp_text")

# save_pretrained would give dense layers, and a vision tower's, the name of a mixture too.
_OF_MIXTURES = ("experts.", "gate.", "shared_experts.", "e_score_correction_bias")
_ONLY_MIXTURES = [[f".mlp.{name}", f".block_sparse_moe.{name}"] for name in _OF_MIXTURES]

# Each entry replaces one rule with others.
_REPLACED: dict[str, tuple[Data, list[Data]]] = {
    "kimi_linear": ([".mlp.", ".block_sparse_moe."], _ONLY_MIXTURES),
    "minimax_m3_vl": ([".mlp.", ".block_sparse_moe."], _ONLY_MIXTURES),
    # transformers 5.9 saves a name that no engine loads.
    "nemotron_h": (["embeddings.weight", "embedding.weight"], []),
    # This only lets a tracker load the checkpoint of the whole model.
    **dict.fromkeys(("sam3_tracker", "sam3_tracker_video"), (["*", "tracker_model.*"], [])),
}

# It would also give these language models a second "model.", which the rules of their base class add too.
_AUDIO_MODELS = ("qwen2_audio", "voxtral", "voxtral_realtime", "audioflamingo3", "glmasr", "musicflamingo")
_REPLACED |= dict.fromkeys(
    (*_AUDIO_MODELS, "granite_speech", "granite_speech_plus", "vibevoice_asr"),
    (["^model.language_model", "^language_model.model"], [["^model.language_model", "^language_model"]]),
)

# And it would cut this into equal parts, though the values have more channels than the queries and the keys.
_CONVOLUTION = {"held": ["linear_attn.conv1d.weight"], "hub": [f"linear_attn.{part}_conv1d.weight" for part in "qkv"]}
_CHANNELS = [[f"linear_num_{part}_heads", f"linear_{part}_head_dim"] for part in ("key", "key", "value")]
_REPLACED["olmo_hybrid"] = _CONVOLUTION | {"steps": [["join", 0]]}, [_CONVOLUTION | {"steps": [["join", 0, _CHANNELS]]}]

# vLLM's loader has these names, and transformers reads both.
_DEEPSEEK_V4_AS_PUBLISHED = {
    "^model.embed_tokens.": "^embed.",
    "^model.hc_head.hc_": "^hc_head_",
    "^model.layers.#.attn.norm.": "^layers.#.attn.kv_norm.",
    "^model.": "^",
}

_ADDED: dict[str, list[Data]] = {
    "deepseek_v4": [{"held": [held], "hub": [hub], "if_like": True} for held, hub in _DEEPSEEK_V4_AS_PUBLISHED.items()],
    "hyperclovax_vision_v2": [
        [f"^model.language_model.{module}.", f"^model.language_model.model.{module}."]
        for module in ("embed_tokens", "layers", "norm")
    ],
}

# What vLLM or SGLang holds in fp32 though transformers does not, beside the vectors that traits.cpp lists for all.
FP32_IN_ENGINES = {
    "deepseek_v32": [".indexer.k_norm."],
    "glm5_next": [".hc_attn_", ".hc_ffn_"],
    "glm_moe_dsa": [".indexer.k_norm."],
    "hy_v3": [".router.gate.weight"],
    "inkling_mm_model": [".gate.bias", ".gate.global_scale"],
    "kimi_linear": [".dt_bias", "_conv1d."],
    "minimax_m2": [".gate.weight"],
    "minimax_m3_vl": [".gate.weight"],
    "step3p7": [".moe.gate.weight"],
}

# Ties within numbered modules, which a default config shows only for its own layers.
_RELATIVE_BIAS = "relative_attention_bias.weight"
TIED_LAYERS = {
    "diffusion_gemma": {
        f"model.encoder.language_model.layers.#.*{end}": f"model.decoder.layers.#.*{end}"
        for end in ("weight", "scale", "_proj")
    },
    "udop": {
        f"{half}.relative_bias.biases.0.{_RELATIVE_BIAS}": f"encoder.block.0.layer.0.SelfAttention.{_RELATIVE_BIAS}"
        for half in ("encoder", "decoder")
    },
    "zamba": {"model.layers.#.shared_transf.*": "model.layers.#.shared_transf.*"},
    "zamba2": {"model.layers.#.shared_transformer.*": "model.layers.#.shared_transformer.*"},
}


def corrected(key: str, rules: list[Data]) -> list[Data]:
    old, new = _REPLACED.get(key, (None, []))
    rules = [one for rule in rules for one in (new if rule == old else [rule])]
    if key in _EITHER_FORM:
        rules = [rule | {"or_stacked": True} if stacks(rule) else rule for rule in rules]
    return rules + _ADDED.get(key, [])


def stacks(rule: Data) -> bool:
    return isinstance(rule, dict) and rule.get("steps", [])[:1] == [["stack"]]
