"""A seeded part of sweep.py, and proof that its checks can fail."""

import random

import pytest
import torch

import shrinking
import sweep

SHRUNK = [name for name in shrinking.ARCHITECTURES if name not in sweep.NOT_SHRUNK]
# Each has a form of its own: transposed experts, a flattened tower, and fp32 tensors in a bf16 model.
SPECIAL = ["Qwen3VLMoeForConditionalGeneration", "Gemma3ForConditionalGeneration", "DeepseekV4ForCausalLM"]
# These tie more than a head, or have several tensors that it might be tied to.
SPECIAL += ["BartForCausalLM", "CamembertForCausalLM", "InstructBlipForConditionalGeneration"]
SPECIAL += ["BigBirdPegasusForCausalLM", "DiffusionGemmaForBlockDiffusion"]
# Newer releases of transformers hold its experts elsewhere.
SPECIAL += ["Qwen3OmniMoeThinkerForConditionalGeneration"]
# Its layers differ in their numbers of heads.
SPECIAL += ["LagunaForCausalLM"]


@pytest.mark.parametrize("name", sorted({*SPECIAL, *random.Random(0).sample(SHRUNK, 10)}))
def test_the_hubs_form_offline_and_live(name):
    assert sweep.outcome_of(name) == ("passed", [])


def test_a_shared_block_is_dropped_only_if_all_of_it_repeats_an_earlier_one(tmp_path):
    name, layers = "Zamba2ForCausalLM", {"layers_block_type": ["hybrid"] * 4, "hybrid_layer_ids": [0, 1, 2, 3]}
    model = shrinking.build(name, shrinking.config_of(name, num_mem_blocks=2, **layers), dtype=torch.float32)
    for layer in model.model.layers:
        layer.shared_transformer.input_layernorm.weight.data.fill_(1)
    assert not list(sweep.problems_of(model, tmp_path))
    kept = {name.split(".")[2] for name in sweep.converted(tmp_path / "saved") if ".shared_transformer." in name}
    assert kept == {"0", "1"}


def test_every_check_notices_one_wrong_element(monkeypatch):
    def spoiled(model, folder, save=shrinking.save_as_published):
        published = save(model, folder)
        model.model.norm.weight.data[3] += 1
        return published

    monkeypatch.setattr(shrinking, "save_as_published", spoiled)
    reasons = [f"{check}: it has other values in model.norm.weight" for check in ("offline", "sent", "narrowed")]
    assert sweep.outcome_of("LlamaForCausalLM") == ("wrong", reasons)
