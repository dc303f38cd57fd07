"""Real PEFT adapters, merged offline and live, against PEFT's own merge in fp32."""

import copy
import json
import re

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

import reshard
from jobs import Job, assert_same_bits, run
from models import build, gathered, held, layers_of, steps
from quantised import convert, quantise_model, read, refusal

ATTENTION = ["q_proj", "v_proj"]
# Name: family, and settings of LoraConfig.
ADAPTERS = {
    "all-linear": ("llama", {"target_modules": "all-linear", "r": 3, "lora_alpha": 7}),
    "patterns-rslora": (
        "qwen3",
        {
            "target_modules": [*ATTENTION, "down_proj"],
            "use_rslora": True,
            "rank_pattern": {"v_proj": 2, "^model.layers.1.mlp.down_proj": 5},
            "alpha_pattern": {r"layers\.0\..*": 3.5, "q_proj": 20},
        },
    ),
    "fan-in-fan-out": ("gpt2", {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}),
    "embedding-and-head": ("mixtral", {"target_modules": ["embed_tokens", "lm_head", "o_proj"], "r": 1}),
    "trained-whole": ("llama", {"target_modules": ATTENTION, "modules_to_save": ["lm_head", "norm"], "bias": "all"}),
}


def adapted(family, base=None, **settings):
    model = peft.get_peft_model(base or build(family), peft.LoraConfig(**settings))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.normal_(std=0.2)
    return model


def saved(folder, family, settings, **saving):
    """The folders of a base model and of an adapter."""
    base = build(family)
    base.save_pretrained(folder / "base")
    adapted(family, base, **settings).save_pretrained(folder / "adapter", save_embedding_layers=False, **saving)
    return folder / "base", folder / "adapter"


def assert_merged(got, wanted, base):
    """Within one step of the result's type, at the larger of weight and change; in fp32 a few, for the sum's order."""
    assert sorted(got) == sorted(wanted)
    assert any(not torch.equal(wanted[name], base[name]) for name in wanted)
    for name, tensor in wanted.items():
        larger = torch.maximum(base[name].abs(), (tensor - base[name]).abs())
        step = torch.exp2(larger.log2().floor() - 7) if got[name].dtype == torch.bfloat16 else 1e-6 * larger.max()
        assert ((got[name].float() - tensor).abs() <= step).all(), name


@pytest.mark.parametrize("name", ADAPTERS)
def test_convert_merges_as_peft_does(name, tmp_path):
    base, adapter = saved(tmp_path, *ADAPTERS[name], safe_serialization=name != "all-linear")
    model = peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained(base), adapter)
    model.merge_and_unload().save_pretrained(tmp_path / "wanted")
    for dtype in "fp32", "bf16":
        out = convert(base, tmp_path / dtype, "--lora", adapter, "--dtype", dtype)
        assert_merged(read(out)[1], read(tmp_path / "wanted")[1], read(base)[1])


def test_the_result_does_not_depend_on_the_cut_and_can_be_quantised(tmp_path):
    base, adapter = saved(tmp_path, *ADAPTERS["all-linear"])
    merged = read(convert(base, tmp_path / "merged", "--lora", adapter))[1]
    shards = convert(base, tmp_path / "shards", "--lora", adapter, to="vllm:tp=2")
    assert_same_bits(read(convert(shards, tmp_path / "joined"))[1], merged)
    quantised = convert(base, tmp_path / "fp8", "--lora", adapter, "--like", base, "--dtype", "fp8-block")
    assert_same_bits(read(quantised)[1], quantise_model(merged))


@pytest.mark.parametrize("power_of_two", [False, True])
def test_a_base_in_fp8_keeps_its_kind_of_scales(power_of_two, tmp_path):
    base, adapter = saved(tmp_path, "llama", {"target_modules": ATTENTION})
    fp8 = convert(base, tmp_path / "fp8", "--dtype", "fp8-block", *["--power-of-two-scales"] * power_of_two)
    config, got = read(convert(fp8, tmp_path / "out", "--lora", adapter))
    merged = read(convert(fp8, tmp_path / "merged", "--lora", adapter, "--dtype", "fp32"))[1]
    changed = {name: tensor for name, tensor in merged.items() if name.split(".")[-2] in ATTENTION}
    assert config == read(fp8)[0]
    assert_same_bits(got, read(fp8)[1] | quantise_model(changed, power_of_two))


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"use_dora": True}, "it sets use_dora"),
        ({"lora_bias": True}, "it sets lora_bias"),
        ({"init_lora_weights": "pissa"}, 'init_lora_weights is "pissa"'),
        ({"trainable_token_indices": [1]}, "it sets trainable_token_indices"),
        ({"layer_replication": [(0, 1), (0, 2)]}, "it sets layer_replication"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_convert_refuses_what_is_not_plain_lora(settings, words, tmp_path):
    base, adapter = saved(tmp_path, "llama", {"target_modules": ATTENTION, "r": 2} | settings)
    assert words in refusal(base, tmp_path / "out", "--lora", adapter)


def test_convert_refuses_an_adapter_that_does_not_fit(tmp_path):
    base, adapter = saved(tmp_path, "llama", {"target_modules": ATTENTION})
    out, q = tmp_path / "out", "model.layers.0.self_attn.q_proj"
    other, tied = saved(tmp_path / "other", "gemma", {"target_modules": ["embed_tokens"]})
    assert f"is for another model: it takes {q}.weight to have shape" in refusal(other, out, "--lora", adapter)
    assert "model.embed_tokens.weight, but the head is tied" in refusal(other, out, "--lora", tied)

    tensors = load_file(adapter / "adapter_model.safetensors")
    save_file({name.replace(".0.", ".9."): t for name, t in tensors.items()}, adapter / "adapter_model.safetensors")
    assert "this one has no model.layers.9.self_attn.q_proj.weight" in refusal(base, out, "--lora", adapter)
    save_file({name: t for name, t in tensors.items() if "lora_B" not in name}, adapter / "adapter_model.safetensors")
    assert f"{q} has no lora_B" in refusal(base, out, "--lora", adapter)
    save_file(tensors, adapter / "adapter_model.safetensors")
    config = json.loads((adapter / "adapter_config.json").read_text())
    for change, words in [
        ({"r": 4}, "not matrices of rank 4"),
        ({"lora_alpha": "8"}, 'lora_alpha has "8", which is no number'),
        ({"alpha_pattern": {"(": 1}}, "cannot be read as a regular expression"),
        ({"peft_type": "IA3"}, 'its peft_type is "IA3"'),
    ]:
        (adapter / "adapter_config.json").write_text(json.dumps(config | change))
        assert words in refusal(base, out, "--lora", adapter)


def fsdp1(model):
    policy = ModuleWrapPolicy({type(layers_of(model.get_base_model())[0])})
    return FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=torch.device("cpu"), use_orig_params=True)


def fsdp1_by_leaf(model):
    """As PEFT advises: frozen and trained tensors are in different flat parameters."""
    policy = peft.utils.other.fsdp_auto_wrap_policy(model)
    return FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=torch.device("cpu"))


def fsdp2(model):
    for module in (*layers_of(model.get_base_model()), model):
        fully_shard(module)
    return model


def merged_by_peft(family, settings, state):
    twin = adapted(family, **settings)
    twin.load_state_dict(state)
    return held(twin.merge_and_unload())


@pytest.mark.parametrize(
    ("name", "wrap"),
    [
        *((name, fsdp2) for name in ADAPTERS),
        *((name, fsdp1) for name in list(ADAPTERS)[2:]),
        ("all-linear", fsdp1_by_leaf),
    ],
)
def test_a_trainer_is_merged_as_it_is_sent(name, wrap, address):
    family, settings = ADAPTERS[name]

    def train(rank):
        model, states = wrap(adapted(family, **settings)), []
        with reshard.Sender(model, address) as sender:
            for version in steps(model, 2):
                states.append(gathered(model))
                sender.send(version)
                assert_same_bits(gathered(model), states[-1])
        return states

    def serve(rank):
        model, seen = build(family, seed=1, dtype=torch.bfloat16), []
        with reshard.Receiver(model, address, rank=0, world_size=1) as receiver:
            for _ in range(2):
                receiver.receive()
                seen.append(held(model))
        return seen

    (states, *_), (seen,) = run(Job(train, 3), Job(serve, distributed=False))
    for state, got in zip(states, seen, strict=True):
        assert_merged(got, merged_by_peft(family, settings, state), held(build(family)))


@pytest.mark.parametrize("wrap", [fsdp1, fsdp2])
def test_frozen_matrices_are_sent_again_only_to_an_engine_that_has_lost_them(wrap, address):
    def train(rank):
        model = wrap(adapted("mixtral", target_modules=ATTENTION))
        with reshard.Sender(model, address) as sender:
            for version in steps(model, 3):
                sender.send(version)

    def serve(rank):
        model, received = build("mixtral", seed=1), []
        frozen = {
            name: t for name, t in held(build("mixtral")).items() if t.dim() > 1 and not re.search("[qv]_proj", name)
        }
        with reshard.Receiver(model, address, rank=0, world_size=1) as receiver:
            for version in (1, 2, 3):
                if version == 3:
                    model.lm_head.weight.data.zero_()
                received.append(receiver.receive().bytes_received)
                assert_same_bits({name: t for name, t in held(model).items() if name in frozen}, frozen)
        assert received[0] == received[2] >= received[1] + sum(t.nbytes for t in frozen.values())

    run(Job(train, 2), Job(serve, distributed=False))


@pytest.mark.parametrize("wrap", [fsdp1, fsdp2])
def test_the_adapters_alone_arrive_as_peft_saves_them(wrap, address):
    settings = {"target_modules": ["embed_tokens", *ATTENTION], "modules_to_save": ["lm_head"]}

    def train(rank):
        with reshard.Sender(wrap(adapted("llama", **settings)), address, lora="adapters") as sender:
            sender.send(1)

    def serve(rank):
        with reshard.TensorReceiver(address, rank=0, world_size=1) as receiver:
            return {name: tensor.clone() for group in receiver.receive() for name, tensor in group}

    _, (got,) = run(Job(train, 2), Job(serve, distributed=False))
    assert_same_bits(got, peft.get_peft_model_state_dict(adapted("llama", **settings), save_embedding_layers=False))


def test_what_peft_does_to_a_connected_model_is_followed_or_refused(address):
    model, engine = adapted("llama", target_modules=ATTENTION), build("llama", seed=1)
    base, wanted = held(build("llama")), held(copy.deepcopy(model).merge_and_unload())
    model.add_adapter("second", peft.LoraConfig(target_modules=ATTENTION))
    with reshard.Sender(model, address) as sender, reshard.Receiver(engine, address, rank=0, world_size=1):
        sender.send(1)
        assert_merged(held(engine), wanted, base)
        model.merge_adapter()
        sender.send(2)
        assert_merged(held(engine), wanted, base)
        model.unmerge_adapter()
        with model.disable_adapter(), pytest.raises(reshard.InputError, match="q_proj is disabled"):
            sender.send(3)
        model.set_adapter("second")
        sender.send(4)
        assert_same_bits(held(engine), held(model.unload()))


@pytest.mark.parametrize(
    ("family", "config", "words"),
    [
        ("llama", peft.LoraConfig(target_modules=ATTENTION, use_dora=True), "q_proj has a DoraLinearVariant"),
        ("llama", peft.IA3Config(target_modules=ATTENTION, feedforward_modules=[]), "IA3"),
        ("gemma", peft.LoraConfig(target_modules=["embed_tokens"]), "embed_tokens.weight has an adapter and is tied"),
        ("qwen3_moe", peft.LoraConfig(target_modules=[], target_parameters=["experts.down_proj"]), "ParamWrapper"),
    ],
    ids=["DoRA", "IA3", "tied", "stacked experts"],
)
def test_a_trainer_that_cannot_be_merged_is_refused(family, config, words, address):
    sender = reshard.Sender(peft.get_peft_model(build(family), config), address)
    receiver = reshard.Receiver(build(family), address, rank=0, world_size=1)
    with sender, receiver, pytest.raises(reshard.InputError, match=words):
        sender.send(1)
