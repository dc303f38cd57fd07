"""Builds each architecture of the installed transformers without weights, and notes what reshard must know of it."""

import copy
import re
from collections import defaultdict
from typing import Any

import torch
import transformers
from transformers.conversion_mapping import get_checkpoint_conversion_mapping, get_model_conversion_mapping
from transformers.models.auto import configuration_auto, modeling_auto

from reshard._trainers.torch.hub_corrections import TIED_LAYERS, Data
from reshard._trainers.torch.hub_rules import fp32_of, parts_of, rules_of

# A type's main class is the first that it has of these kinds, or else its first of any kind.
MAIN_KINDS = ["IMAGE_TEXT_TO_TEXT", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "MASKED_LM", "CAUSAL_LM"]

# Some default configs describe no model. These fill their gaps, and have no effect on names.
GAPS = {
    "head_dim": 64,
    "num_key_value_heads": 2,
    "num_experts": 2,
    "n_routed_experts": 2,
    "n_shared_experts": 1,
    "num_experts_per_tok": 1,
    "top_k_experts": 1,
    "moe_intermediate_size": 8,
    "vocabulary_map": {"<image>": 0},
    "deepstack_layer_map": [[0, 0]],
    "downsample_rate": "1/2",
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 256,
    "indexer_budget": 8,
    "indexer_compress_ratio": 2,
}
ANY_TOWER = {"vision_config": {"model_type": "siglip_vision_model"}}
REPAIRS = {
    "aya_vision": ANY_TOWER,
    "diffusion_gemma": {"vision_config": {"model_type": "gemma4_vision"}},
    "fast_vlm": ANY_TOWER,
    "granite4_vision": {"text_config": {"model_type": "granite4_vision_text"}},
    "idefics3": {"pad_token_id": 0, "text_config": {"model_type": "llama"}},
    "smolvlm": {"pad_token_id": 0, "text_config": {"model_type": "llama"}},
    "qwen3_omni_moe": {"enable_audio_output": False},
    "deepseek_ocr2": {"text_config": {"num_hidden_layers": 2, "mlp_layer_types": ["dense", "sparse"]}},
    "lfm2_moe": {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]},
}


def classes_by_type() -> dict[str, list[str]]:
    """The names of each type's classes, with the main one first."""
    first = [f"MODEL_FOR_{kind}_MAPPING_NAMES" for kind in MAIN_KINDS] + ["MODEL_MAPPING_NAMES"]
    classes = defaultdict(list)
    for table in first + sorted(name for name in vars(modeling_auto) if name.endswith("_MAPPING_NAMES")):
        for model_type, names in getattr(modeling_auto, table).items() if table.startswith("MODEL") else ():
            classes[model_type] += [names] if isinstance(names, str) else names
    return {kind: list(dict.fromkeys(classes[kind])) for kind in sorted(configuration_auto.CONFIG_MAPPING_NAMES)}


def entry_of(model_type: str, classes: list[str]) -> Data:
    keyed = [name for name in [*classes, model_type] if get_checkpoint_conversion_mapping(name) is not None]
    is_composite = bool(configuration_auto.CONFIG_MAPPING[model_type].sub_configs)
    # The other classes of a plain type have the main one's conversions.
    wanted = classes if is_composite or set(keyed) - {model_type} else classes[:1]
    models = {name: model for name in wanted if (model := build(model_type, name)) is not None}
    if not models:
        entry = {"parts": [["", key] for key in keyed[-1:] if rules_of(key)], "not_built": bool(classes)}
        return {key: value for key, value in entry.items() if value}

    main = next(iter(models.values()))
    parts = parts_of(main)
    others = {name: its for name, model in models.items() if (its := parts_of(model)) != parts}
    base = modeling_auto.MODEL_MAPPING_NAMES.get(model_type)
    rules = [rule for _, key in parts_of(main, open_slots=False) for rule in rules_of(key)]
    entry = {
        "parts": parts,
        "classes": classes if any(part[0] == "" for part in parts) else None,
        "other_parts": others,
        "base": base if base in others else None,
        **fp32_of(main, rules, (name for name, tensor in main.state_dict().items() if tensor.dtype == torch.float32)),
        "router_last": has_router_last(main),
        "tied": ties_of(main) | TIED_LAYERS.get(model_type, {}),
    }
    return {key: value for key, value in entry.items() if value}


def has_router_last(model: Any) -> bool:
    """Whether a mixture lists its experts before its router, which decides their order in FSDP1's flat parameter."""
    orders = ([key for key in module._modules if key in ("experts", "gate")] for module in model.modules())
    return ["experts", "gate"] in orders


def ties_of(model: Any) -> dict[str, str]:
    """The hub's names of the tensors that repeat another if the config ties the embeddings, but for the usual head."""
    transforms = get_model_conversion_mapping(model, add_legacy=False)
    undo = [one.reverse_transform() for one in reversed(transforms) if type(one).__name__ == "WeightRenaming"]

    def on_hub(name: str) -> str:
        for one in undo:
            name = one.rename_source_key(name)[0]
        return name

    tied = {}
    for prefix, module in model.named_modules():
        declared = getattr(module, "_tied_weights_keys", None) or {}
        tied |= {f"{prefix}.{one}".lstrip("."): f"{prefix}.{other}".lstrip(".") for one, other in declared.items()}
    # What is declared may be a pattern, which the model has spelt out if it is tied.
    names = model.state_dict().keys()
    tied = {one: other for one, other in tied.items() if one in names and other in names} | model.all_tied_weights_keys
    pairs = ((on_hub(one), on_hub(tied.get(other, other))) for one, other in sorted(tied.items()))
    usual = "lm_head.weight", "embed_tokens.weight"
    return {
        one: other
        for one, other in pairs
        if not (one.endswith(usual[0]) and other.endswith(usual[1])) and not re.search(r"\.\d+\.", one + other)
    }


def build(model_type: str, name: str) -> Any:
    """None if no config at hand will do, or a package is missing."""
    kind = configuration_auto.CONFIG_MAPPING[model_type]
    for configure in (kind, lambda: kind.from_dict(filled(kind().to_dict()) | REPAIRS.get(model_type, {}))):
        try:
            with torch.device("meta"):
                return getattr(transformers, name)._from_config(
                    configure(), attn_implementation="eager", dtype=torch.bfloat16
                )
        except Exception:  # Each architecture fails in its own way.
            continue
    return None


def filled(settings: dict[str, Any]) -> dict[str, Any]:
    nested = {key: filled(value) for key, value in settings.items() if key.endswith("_config") and value}
    gaps = {key: copy.deepcopy(value) for key, value in GAPS.items() if settings.get(key, "") is None}
    return settings | nested | gaps
