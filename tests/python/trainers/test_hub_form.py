"""The hub's names and forms where `save_pretrained` does not tell them. The sweep compares with that."""

import json
import re
import subprocess

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import conversion_mapping, core_model_loading

import reshard
import shrinking
from jobs import PROGRAM, Job, assert_same_bits, run
from reshard._trainers.torch import hub


def tiny(name, **changes):
    return shrinking.build(name, shrinking.config_of(name, **changes), dtype=torch.float32)


def program(*arguments):
    done = subprocess.run([PROGRAM, *arguments], capture_output=True, text=True, check=False)
    assert done.returncode in (0, 2), done.stdout + done.stderr
    if done.returncode:
        raise reshard.InputError(done.stderr)
    return done.stdout


def converted(folder, *flags):
    output = folder.with_name("converted")
    program("convert", folder, "--to", "hf", "-o", output, "--overwrite", *flags)
    return load_file(output / "model.safetensors")


def digest_of(folder):
    return json.loads(program("inspect", folder, "--digest", "--json"))["digest"]


def write(folder, model, tensors=None, *, published=False, **changes):
    """As a trainer of one rank saves them, or as files for the hub."""
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(shrinking.merged(model.config.to_dict(), changes)))
    tensors = {name: one.contiguous() for name, one in (tensors or model.state_dict()).items()}
    if published:
        save_file(tensors, folder / "model.safetensors")
    else:
        torch.save(tensors, folder / "model_world_size_1_rank_0.pt")
    return folder


def saved(model, folder):
    model.save_pretrained(folder)
    return load_file(folder / "model.safetensors")


def sent(model, **settings):
    def both(rank):
        with reshard.Sender(model, "127.0.0.1:0") as sender:
            receiver = reshard.TensorReceiver(sender.address, **settings)
            sending = sender.send(1, blocking=False)
            tensors = {name: one.clone() for group in receiver.receive() for name, one in group}
            sending.result()
        return tensors

    return run(Job(both, distributed=False))[0][0]


def test_two_published_forms_are_one_model(tmp_path):
    model = tiny("Qwen3_5MoeForCausalLM")
    forms = {"separate": saved(model, tmp_path / "separate"), "stacked": model.state_dict()}
    first = ".layers.0.mlp.experts."
    forms["mixed"] = {name: one for name, one in forms["separate"].items() if first in name}
    forms["mixed"] |= {name: one for name, one in forms["stacked"].items() if first not in name}
    folders = {form: write(tmp_path / form, model, tensors, published=True) for form, tensors in forms.items()}
    trained = write(tmp_path / "trained", model)

    assert_same_bits(converted(trained), forms["separate"])
    assert len({digest_of(folder) for folder in (trained, *folders.values())}) == 1
    for form, base in folders.items():
        assert_same_bits(converted(base), forms[form])
        for source in trained, folders["separate"], folders["stacked"]:
            assert_same_bits(converted(source, "--like", base), forms[form])
            program("verify", source, base)
            program("verify", base, source)

    quantised = converted(trained, "--dtype", "fp8-block")
    assert "model.layers.1.mlp.experts.0.up_proj.weight_scale_inv" in quantised
    assert_same_bits(converted(folders["stacked"], "--dtype", "fp8-block"), quantised)
    assert_same_bits(converted(trained, "--like", folders["stacked"], "--dtype", "fp8-block"), quantised)

    forms["stacked"]["model.layers.1.mlp.experts.gate_up_proj"][2, -1, 0] += 1
    write(folders["stacked"], model, published=True)
    done = subprocess.run([PROGRAM, "verify", folders["stacked"], folders["separate"]], capture_output=True, text=True)
    assert done.returncode == 1
    assert "model.layers.1.mlp.experts.2.up_proj.weight: 1 of" in done.stdout


def test_deepseek_v4_follows_a_base_with_deepseeks_own_names(tmp_path):
    model = tiny("DeepseekV4ForCausalLM")
    own = {}
    for name, one in saved(model, tmp_path / "saved").items():
        name = name.removeprefix("model.").replace("embed_tokens", "embed").replace("hc_head.hc_", "hc_head_")
        own[name.replace(".attn.norm.", ".attn.kv_norm.")] = one
    base = write(tmp_path / "base", model, own, published=True)
    assert_same_bits(converted(base), own)
    assert_same_bits(converted(write(tmp_path / "trained", model), "--like", base), own)


@pytest.mark.parametrize("width", [24, shrinking.HIDDEN // 2, shrinking.HIDDEN])
def test_qwen3_vls_experts_end_up_transposed_once_even_if_some_are_square(width, tmp_path):
    model = tiny("Qwen3VLMoeForConditionalGeneration", expert_width=width)
    wanted = {name: one.mT if ".experts." in name else one for name, one in model.state_dict().items()}
    # transformers 4 holds them as the hub has them.
    for held in model.state_dict(), wanted:
        for published in False, True:
            folder = write(tmp_path / f"{held is wanted}{published}", model, held, published=published)
            assert_same_bits(converted(folder), wanted)


def test_llava_has_one_form_from_every_release(tmp_path, monkeypatch):
    model = tiny("LlavaForConditionalGeneration")
    wanted = shrinking.save_as_published(model, tmp_path / "hub")
    late_4 = {name.replace("tower.", "tower.vision_model."): one for name, one in model.state_dict().items()}
    for release, held in ("5", model.state_dict()), ("4.52", late_4), ("4.51", wanted):
        assert_same_bits(converted(write(tmp_path / release, model, held)), wanted)
    model.save_pretrained(tmp_path / "saved")
    assert_same_bits(converted(tmp_path / "saved"), wanted)

    # transformers 4 has no conversions to ask for, and has the level in memory.
    monkeypatch.setattr(hub, "installed_data", lambda model: "")
    model.model.vision_tower = torch.nn.ModuleDict({"vision_model": model.model.vision_tower})
    assert_same_bits(sent(model), wanted)


def test_files_of_other_code_with_the_same_model_type_keep_their_names(tmp_path):
    model = tiny("LlavaForConditionalGeneration")
    tensors = {name.replace("language_model.", ""): one for name, one in model.state_dict().items()}
    folder = write(tmp_path / "first", model, tensors, published=True, architectures=["LlavaLlamaForCausalLM"])
    assert_same_bits(converted(folder), tensors)


@pytest.mark.parametrize("name", ["MixtralForCausalLM", "Glm4MoeLiteForCausalLM", "Qwen3VLMoeForConditionalGeneration"])
def test_a_users_own_class_gets_the_hubs_experts(name, tmp_path):
    model = tiny(name)
    folder = write(tmp_path / "own", model, published=True, architectures=["PolicyWithValueHead"])
    assert_same_bits(converted(folder), shrinking.save_as_published(model, tmp_path / "hub"))


def test_what_save_pretrained_gets_wrong(tmp_path):
    model = tiny("OlmoHybridForCausalLM")
    attention = model.model.layers[0].linear_attn
    parts = attention.conv1d.weight.detach().split([attention.key_dim, attention.key_dim, attention.value_dim])
    wanted = {f"model.layers.0.linear_attn.{part}_conv1d.weight": one for part, one in zip("qkv", parts, strict=True)}
    got = converted(write(tmp_path / "olmo", model))
    assert_same_bits({name: got[name] for name in wanted}, wanted)

    got = converted(write(tmp_path / "kimi", tiny("KimiLinearForCausalLM")))
    assert {"model.layers.0.mlp.up_proj.weight", "model.layers.1.block_sparse_moe.experts.0.w3.weight"} <= got.keys()


def test_an_unknown_type_passes_only_without_a_sign_of_transformers_changes(tmp_path):
    unknown = {"model_type": "from_the_future", "architectures": ["FutureForCausalLM"]}
    dense = tiny("Olmo2ForCausalLM")
    assert_same_bits(converted(write(tmp_path / "dense", dense, **unknown)), dense.state_dict())

    mixture = tiny("OlmoeForCausalLM")
    trained = write(tmp_path / "trained", mixture, **unknown)
    with pytest.raises(reshard.InputError, match=r"a stack of experts.*'from_the_future'.*--like"):
        converted(trained)
    for form, tensors in ("separate", saved(mixture, tmp_path / "saved")), ("stacked", mixture.state_dict()):
        base = write(tmp_path / form, mixture, tensors, published=True, **unknown)
        assert_same_bits(converted(base), tensors)
        assert_same_bits(converted(trained, "--like", base), tensors)

    llava = tiny("LlavaForConditionalGeneration")
    with pytest.raises(reshard.InputError, match=r"under model.language_model.*--like"):
        converted(write(tmp_path / "llava", llava, **unknown))
    inner = llava.state_dict() | {"model.language_model.layers.0.mlp.experts.down_proj": torch.ones(2, 3, 4)}
    with pytest.raises(reshard.InputError, match=r"a stack of experts.*'from_the_future'"):
        converted(write(tmp_path / "inner", llava, inner, text_config=unknown))


def test_a_live_model_that_is_newer_than_the_data_gets_its_own_conversions(tmp_path):
    model = tiny("OlmoeForCausalLM")
    model.config.model_type = "from_the_future"
    rules = conversion_mapping.get_checkpoint_conversion_mapping("olmoe")
    rules += [core_model_loading.WeightRenaming(r"\.attention\.", ".self_attn.")]
    conversion_mapping.register_checkpoint_conversion_mapping("from_the_future", rules, overwrite=True)
    wanted = core_model_loading.revert_weight_conversion(model, model.state_dict())
    assert "model.layers.0.attention.q_proj.weight" in wanted
    assert_same_bits(sent(model), wanted)


def test_a_model_within_a_wrapper_gets_the_hubs_names(tmp_path):
    model = tiny("MixtralForCausalLM")
    wrapper = torch.nn.ModuleDict({"policy": model, "value": torch.nn.Linear(2, 1, bias=False)})
    wanted = {f"policy.{name}": one for name, one in saved(model, tmp_path).items()}
    assert_same_bits(sent(wrapper), wanted | {"value.weight": wrapper["value"].weight.detach()})


@pytest.mark.parametrize("family", ["Qwen2_5_VL", "Gemma3", "Mistral3"])
def test_a_tower_is_left_out_only_by_choice(family, tmp_path):
    model, base = tiny(f"{family}ForConditionalGeneration"), tmp_path / "base"
    whole = shrinking.save_as_published(model, base)
    text = {name: one for name, one in whole.items() if not re.match("visual|vision_tower|multi_modal", name)}
    trained = write(tmp_path / "trained", model, text, published=True, architectures=[type(model).__name__])
    with pytest.raises(reshard.InputError, match="--dropped copy"):
        converted(trained)
    assert_same_bits(converted(trained, "--like", base, "--dropped", "copy"), whole)
    assert_same_bits(converted(trained, "--like", base, "--dropped", "omit"), text)
    assert_same_bits(converted(base, "--exclude", "[vm][iu]*"), text)
    if family != "Mistral3":  # It has no family.
        with pytest.raises(reshard.InputError, match=r"model\.norm\.weight is missing"):
            converted(base, "--exclude", "*model.norm.weight")


@pytest.mark.parametrize("family", ["Mistral3", "InternVL", "Mllama", "Llama4"])
def test_a_tower_of_another_depth_is_refused(family, tmp_path):
    model = tiny(f"{family}ForConditionalGeneration")
    converted(write(tmp_path / "trained", model))
    with pytest.raises(reshard.InputError, match=r"layers are stored as .* the vision_config of .* 77"):
        converted(write(tmp_path / "trained", model, vision_config={"num_hidden_layers": 77}))


def test_an_adapter_has_the_names_in_memory(tmp_path):
    model = tiny("LlavaForConditionalGeneration")
    shrinking.save_as_published(model, tmp_path / "base")
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False))
    adapted.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    wanted = shrinking.save_as_published(adapted.merge_and_unload(), tmp_path / "merged")
    torch.testing.assert_close(converted(tmp_path / "base", "--lora", tmp_path / "adapter"), wanted)


@pytest.mark.parametrize(
    ("name", "changes", "named"),
    [
        ("OlmoeForCausalLM", {"num_experts": 8}, r"4 experts are stored as model.layers.0.mlp.experts.\*.* 8"),
        ("OlmoeForCausalLM", {"intermediate_size": 12}, r"experts.0.up_proj.weight has shape .* intermediate_size 12"),
        ("Gemma2ForCausalLM", {"intermediate_size": 12}, r"mlp.up_proj.weight has shape .* intermediate_size 12"),
        ("Gemma2ForCausalLM", {"num_key_value_heads": 4}, r"k_proj.weight has shape .* num_key_value_heads 4"),
        ("LlavaForConditionalGeneration", {"text_config": {"head_dim": 2}}, r"the text_config of .* head_dim 2"),
        ("OlmoeForCausalLM", {"num_key_value_heads": 4}, r"v_proj.weight has shape .* num_key_value_heads 4"),
        ("JambaForCausalLM", {"model_type": "olmoe"}, r"experts.gate_up_proj.* no stack of experts under that name"),
        (
            "Llama4ForConditionalGeneration",
            {"text_config": {"intermediate_size": 12}},
            r"experts.down_proj has shape .* intermediate_size 12",
        ),
        (
            "Llama4ForConditionalGeneration",
            {"text_config": {"num_key_value_heads": 4}},
            r"language_model.*k_proj.weight has shape",
        ),
        (
            "Llama4ForConditionalGeneration",
            {"vision_config": {"intermediate_size": 7}},
            r"fc1.weight has shape .* intermediate_size 7",
        ),
        ("LlavaForConditionalGeneration", {"vision_config": {"patch_size": 7}}, r"patch_embedding.* patch_size 7"),
    ],
)
def test_another_models_config_is_refused_without_a_family(name, changes, named, tmp_path):
    with pytest.raises(reshard.InputError, match=named):
        converted(write(tmp_path / "trained", tiny(name), **changes))


def test_a_config_without_its_language_model_is_refused(tmp_path):
    folder = write(tmp_path / "trained", tiny("LlavaForConditionalGeneration"))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({key: config[key] for key in config.keys() - {"text_config"}}))
    with pytest.raises(reshard.InputError, match=r"stored as language_model.model.layers.\*, .* no text_config"):
        converted(folder)


def test_a_second_depth_or_second_heads_are_no_mismatch(tmp_path):
    janus = tiny("JanusForConditionalGeneration", vision_config={"depth": 2, "num_hidden_layers": 3})
    sliding = {"num_hidden_layers": 1, "layer_types": ["hybrid_sliding"], "mlp_layer_types": ["dense"]}
    inkling = tiny("InklingForCausalLM", swa_num_key_value_heads=4, **sliding)
    for model in janus, inkling:
        program("inspect", write(tmp_path / model.config.model_type, model))


@pytest.mark.parametrize(
    ("name", "dtype", "wide"),
    [
        ("Ernie4_5_MoeForCausalLM", "bf16", r"mlp\.gate\.weight|e_score"),  # By transformers' list.
        ("HunYuanMoEV1ForCausalLM", "bf16", r"gate\.wg\."),  # transformers makes it so.
        ("MiniMaxM2ForCausalLM", "bf16", r"moe\.gate\.weight|e_score"),  # Only the engines keep them so.
        ("DeepseekV32ForCausalLM", "bf16", r"k_norm|e_score"),
        ("LongcatFlashForCausalLM", "bf16", r"e_score"),
        ("LongcatFlashForCausalLM", "fp16", r"e_score|classifier"),
    ],
)
def test_a_cast_spares_what_is_kept_in_fp32(name, dtype, wide, tmp_path):
    model = tiny(name)
    narrow = {"bf16": torch.bfloat16, "fp16": torch.float16}[dtype]
    published = saved(model, tmp_path / "hub")
    wanted = {name: one if re.search(wide, name) else one.to(narrow) for name, one in published.items()}
    assert {one.dtype for one in wanted.values()} == {narrow, torch.float32}
    assert_same_bits(converted(write(tmp_path / "trained", model), "--dtype", dtype), wanted)
    vectors = {name: one for name, one in published.items() if one.dim() < 2}
    assert_same_bits(sent(model, dtype=narrow), wanted | vectors)
