"""The table's names and shapes, against what transformers saves."""

import re
from pathlib import Path

import pytest
import transformers
from safetensors.torch import load_file

from reshard import _core

SIZES = dict(
    vocab_size=31, hidden_size=16, intermediate_size=24, num_hidden_layers=3, num_attention_heads=4,
    num_key_value_heads=2, pad_token_id=0, bos_token_id=1, eos_token_id=2,
)  # fmt: skip
EXPERTS = dict(moe_intermediate_size=6, num_experts_per_tok=2)
LATENT = dict(q_lora_rank=10, kv_lora_rank=12, qk_nope_head_dim=6, qk_rope_head_dim=4, v_head_dim=8)


@pytest.mark.parametrize(
    ("model_type", "fields"),
    [
        ("mistral", {"tie_word_embeddings": True}),
        ("qwen2_moe", EXPERTS | {"num_experts": 3, "shared_expert_intermediate_size": 10, "mlp_only_layers": [1]}),
        ("qwen2_moe", EXPERTS | {"num_experts": 3, "shared_expert_intermediate_size": 10, "qkv_bias": False}),
        ("glm4_moe", EXPERTS | {"n_routed_experts": 3, "n_shared_experts": 2, "first_k_dense_replace": 2}),
        ("glm4_moe", EXPERTS | {"n_routed_experts": 3, "attention_bias": True, "use_qk_norm": True, "head_dim": 8}),
        ("deepseek_v3", EXPERTS | LATENT | {"n_routed_experts": 8, "n_shared_experts": 0, "first_k_dense_replace": 1}),
        # The examples of a user's file in the first release's manual, and in today's.
        ("smollm3", {}),
        ("seed_oss", {"head_dim": 8, "attention_bias": True, "attention_out_bias": False}),
    ],
)
@pytest.mark.filterwarnings("ignore:Initializing zero-element")
def test_a_family_has_the_tensors_that_transformers_saves(tmp_path, monkeypatch, model_type, fields):
    root = Path(__file__).parents[3]
    manual = (root / "docs/families.md").read_text()
    (tmp_path / "families.json").write_text(re.search(r"```json\n(.*?)```", manual, re.DOTALL)[1])
    monkeypatch.setenv("RESHARD_FAMILIES", f"{root}/tests/data/families/version-1.json:{tmp_path}/families.json")
    config = transformers.AutoConfig.for_model(model_type, **SIZES | fields)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    saved = load_file(tmp_path / "model.safetensors")
    ours = _core.Layout.from_spec("hf", tmp_path, None).tensors()
    assert {name: info.shape for name, info in ours.items()} == {n: t.shape for n, t in saved.items() if t.numel()}
