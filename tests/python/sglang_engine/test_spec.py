"""The `sglang` spec's defaults and refusals. test_families.py compares its layouts with SGLang's."""

import json
import tempfile

import pytest

import reshard
from checkpoints import MODELS
from reshard._core import Layout


def shapes(spec, model, **changes):
    config = json.loads((MODELS / model / "config.json").read_text()) | changes
    with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
        print(json.dumps(config), file=file, flush=True)
        return {b.name: tuple(b.shape) for b in Layout.from_spec(f"sglang:{spec}", file.name, None).buffers(0)}


@pytest.mark.parametrize(
    ("spec", "changes", "slots", "fused"),
    [
        ("tp=2", dict(n_routed_experts=256), 257, True),
        ("tp=2,fuse=0", dict(n_routed_experts=256), 256, False),
        ("tp=2,ep=2", dict(n_routed_experts=256), 128, False),
        ("tp=2", dict(n_routed_experts=256, n_shared_experts=2), 256, False),
        ("tp=2", dict(n_routed_experts=384, model_type="kimi_k2"), 384, False),
    ],
)
def test_only_deepseek_v3_itself_fuses_its_shared_expert_by_default(spec, changes, slots, fused):
    held = shapes(spec, "deepseek_v3", **changes)
    assert held["model.layers.1.mlp.experts.w2_weight"][0] == slots
    assert ("model.layers.1.mlp.shared_experts.down_proj.weight" not in held) == fused


@pytest.mark.parametrize(
    ("spec", "model", "changes", "message"),
    [
        ("tp=4,dp=3", "qwen3", {}, "dp=3 must divide tp=4"),
        ("tp=2,ep=4", "mixtral", {}, "ep=4 must divide tp=2"),
        ("fuse=yes", "glm4_moe", {}, "fuse must be 0 or 1"),
        ("tp=3", "qwen3", {}, "8 query heads do not split evenly over tp=3"),
        ("pp=7", "qwen3", {}, "pp=7 exceeds the 6 layers"),
        ("tp=2,ep=2", "qwen3", {}, "ep=2 needs a model with experts"),
        (
            "tp=4,ep=4",
            "qwen3_moe",
            {"mlp_only_layers": [], "decoder_sparse_step": 1},
            "6 experts do not split evenly over ep=4",
        ),
        ("tp=8,dp=2", "glm4_moe", {}, "tp=8 exceeds the 4 experts"),
        ("tp=2,dp=2", "mixtral", {}, "no data-parallel attention"),
        ("tp=2,ep=2,fuse=1", "glm4_moe", {}, "fuse=1 needs ep=1"),
        ("fuse=1", "deepseek_v3_lite", {}, "one shared expert"),
        ("tp=1", "llama", {}, "no place for model.layers.0.mlp.gate_proj.bias"),
        ("tp=1", "qwen3_moe", {}, "no place for model.layers.1.mlp.gate_proj.weight"),
        ("tp=1", "mixtral", dict(tie_word_embeddings=True), "cannot tie its head to the embedding$"),
        ("pp=2", "mistral", dict(tie_word_embeddings=True), "across stages"),
    ],
)
def test_what_sglang_would_not_load_whole_is_refused(spec, model, changes, message):
    with pytest.raises(reshard.InputError, match=message):
        shapes(spec, model, **changes)
