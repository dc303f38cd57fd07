"""Models that no family describes, and families that are wrong. Bridge's own export says what must arrive."""

import importlib.util
import json
import logging
import os
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import bridged
import hub_models
import jobs
import reshard
from bridged import Parallel
from hub_models import DECODER, Model, without
from reshard._trainers import source_for

# isort: split
from megatron.bridge.models.minimax_m2 import minimax_m2_bridge
from megatron.bridge.models.olmoe.olmoe_bridge import OlMoEBridge
from megatron.bridge.models.qwen.qwen3_bridge import Qwen3Bridge
from megatron.core.transformer import TransformerConfig

CHOICE = "RESHARD_MEGATRON_MAPPING"
TOKENS = dict(bos_token_id=1, eos_token_id=2)
OLMOE = Model(
    "OlmoeForCausalLM",
    without(DECODER, "head_dim")
    | TOKENS
    | dict(hidden_size=32, num_key_value_heads=4, num_experts=4, num_experts_per_tok=2),
)
MINIMAX = Model("MiniMaxM2ForCausalLM", DECODER | TOKENS | dict(num_local_experts=4, num_experts_per_tok=2))
EXAONE = Model(
    "Exaone4ForCausalLM",
    DECODER | dict(num_hidden_layers=4, layer_types=["full_attention"] * 4, tie_word_embeddings=True),
)
VERSIONS = range(3)
slow = pytest.mark.slow


class Engine(reshard.Sink):
    """Takes every tensor whole, and offers the config as vLLM and SGLang do."""

    def __init__(self, folder):
        self.folder, self.versions = folder, []

    def config_json(self):
        return (self.folder / "config.json").read_text()

    def describe(self, offer):
        self.offer = offer
        return [reshard.Buffer.holding(name, info.shape, info.dtype) for name, info in offer.tensors.items()]

    def begin(self, version):
        tensors = {name: torch.empty(info.shape, dtype=info.dtype) for name, info in self.offer.tensors.items()}
        self.versions.append(tensors | {alias: tensors[name] for alias, name in self.offer.aliases.items()})
        return list(tensors.values())


def assert_follows_export(folder, parallel, tied=False, prepare=lambda trainer: None, **settings):
    address = jobs.free_address()

    def train(rank):
        trainer, exports = bridged.Trainer(folder, parallel, **settings), []
        prepare(trainer)
        with reshard.Sender(trainer.chunks, address) as sender:
            for version in VERSIONS:
                for parameter in (one for chunk in trainer.chunks for one in chunk.parameters()):
                    parameter.data.mul_(-0.75).add_(version / 8)
                sender.send(version, blocking=False).result()
                exports.append(trainer.export())
        return exports

    def serve(_):
        engine = Engine(folder)
        with reshard.Receiver(engine, address) as receiver:
            for _ in VERSIONS:
                receiver.receive()
        return engine.versions

    (exports, *_), (received,) = jobs.run(jobs.Job(train, parallel.ranks), jobs.Job(serve, distributed=False))
    for got, wanted in zip(received, exports, strict=True):
        jobs.assert_same_bits(got, wanted | ({"lm_head.weight": wanted["model.embed_tokens.weight"]} if tied else {}))


def describe(trainer, **changes):
    config = json.loads((trainer.folder / "config.json").read_text()) | changes
    return source_for(trainer.chunks, config, "merged").describe()


def assert_refused(trainer, message, **changes):
    with pytest.raises(reshard.InputError, match=message):
        describe(trainer, **changes)


def assert_has_no_family(trainer):
    with mock.patch.dict(os.environ, {CHOICE: "family"}):
        assert_refused(trainer, "no family describes the model_type")


def changing_export(**changes):
    """As a bridge may, it applies each function to the tensors whose names have that word."""

    def modify(self, task, tensors, state):
        change = {name: changes[word] for name in tensors for word in changes if word in name}
        return {name: change[name](one) if name in change else one for name, one in tensors.items()}

    return mock.patch.object(OlMoEBridge, "maybe_modify_converted_hf_weight", modify)


def divide_by_the_loaded_norm(self, task, tensors, state):
    if "lm_head.weight" in tensors and "model.norm.weight" in state:
        return {"lm_head.weight": tensors["lm_head.weight"] / state["model.norm.weight"]}
    return tensors


@pytest.fixture(scope="module")
def olmoe(tmp_path_factory):
    hub_models.write(OLMOE, folder := tmp_path_factory.mktemp("olmoe"))
    return folder


@pytest.mark.parametrize("parallel", [Parallel(tp=2, ep=2), pytest.param(Parallel(pp=2, ep=2), marks=slow)], ids=str)
def test_olmoe(olmoe, parallel):
    assert_follows_export(olmoe, parallel, prepare=assert_has_no_family)


@slow
def test_minimax_m2(tmp_path):
    hub_models.write(MINIMAX, tmp_path)
    # Bridge loads its norms by way of a GPU.
    with mock.patch.object(minimax_m2_bridge, "torch", SimpleNamespace(**vars(torch) | dict(device=lambda *_: "cpu"))):
        assert_follows_export(tmp_path, Parallel(tp=2, pp=2, etp=2), prepare=assert_has_no_family)


@slow
@pytest.mark.skipif(not importlib.util.find_spec("megatron.bridge.models.exaone"), reason="this Bridge lacks EXAONE")
def test_a_tied_model_with_a_padded_vocabulary_in_virtual_stages(tmp_path):
    hub_models.write(EXAONE, tmp_path)
    assert_follows_export(tmp_path, Parallel(pp=2, vpp=2), True, assert_has_no_family, should_pad_vocab=True)


@pytest.mark.parametrize("name", ["gpt_oss", "qwen3_next"])
def test_interleaved_stacks_and_norms_that_differ_by_one(name, tmp_path, monkeypatch):
    monkeypatch.setenv(CHOICE, "bridge")
    hub_models.write(hub_models.MODELS[name], tmp_path)
    assert_follows_export(tmp_path, Parallel(tp=2, ep=2))


def test_small_tensors_are_computed_for_each_update(olmoe):
    with changing_export(o_proj=lambda w: -w.float().exp(), post_attention=lambda w: w.cumsum(0), down_proj=torch.neg):
        assert_follows_export(olmoe, Parallel(tp=2, ep=2))


@slow
def test_nothing_is_computed_from_a_weight_that_was_freed(olmoe):
    def check(trainer):
        source = source_for(trainer.chunks, olmoe, "merged")
        source.describe()
        trainer.chunks[0].module.decoder.final_layernorm.weight.untyped_storage().resize_(0)
        with pytest.raises(reshard.InputError, match=r"final_layernorm\.weight has been freed"):
            source.computed(source.acquire(0))

    with changing_export(**{"model.norm": torch.neg}):
        bridged.run(check, olmoe, Parallel())


def test_what_cannot_be_read_in_place_is_refused_by_name(olmoe):
    def reduced(tensor):
        dist.all_reduce(torch.ones(1))
        return tensor

    def check(trainer):
        for changes, message in (
            (dict(o_proj=lambda w: w / w.norm()), r"linear_proj.weight .* computes .*o_proj.weight from the shards"),
            (dict(lm_head=lambda w: (w * 2).repeat(1, 200)), "output_layer.weight .* bytes are too many"),
            (dict(lm_head=reduced), "runs a collective .* at output_layer.weight"),
        ):
            with changing_export(**changes):
                assert_refused(trainer, message)
        with mock.patch.object(OlMoEBridge, "maybe_modify_converted_hf_weight", return_value={}):
            assert_refused(trainer, "exports nothing of it")
        with mock.patch.object(OlMoEBridge, "maybe_modify_converted_hf_weight", divide_by_the_loaded_norm):
            assert_refused(trainer, "output_layer.weight .* computes lm_head.weight with the checkpoint")
        assert_refused(trainer, "has num_attention_heads 4, but the Sender's config has 8", num_attention_heads=8)
        assert_refused(trainer, "has a head of its own", tie_word_embeddings=True)
        assert_refused(trainer, "no bridge for the architectures", architectures=["NewForCausalLM"])

    bridged.run(check, olmoe, Parallel(tp=2))


@slow
def test_a_failure_on_one_stage_reaches_every_rank(olmoe):
    address, message = jobs.free_address(), "value_head.weight cannot be read in place .* no mapping"

    def train(rank):
        trainer = bridged.Trainer(olmoe, Parallel(pp=2))
        if rank == 1:
            trainer.chunks[0].module.value_head = torch.nn.Linear(32, 1, bias=False)
        with pytest.raises(reshard.InputError, match=message):
            reshard.Sender(trainer.chunks, address).send(0)

    def serve(_):
        with pytest.raises(reshard.InputError, match=message):
            reshard.Receiver(Engine(olmoe), address).receive()

    jobs.run(jobs.Job(train, 2), jobs.Job(serve, distributed=False))


def mlp(view):
    tensors = [{"hub": f"{name}_proj.weight", "shape": ["width", "hidden_size"], "tp": 0} for name in ("gate", "up")]
    down = {"hub": "down_proj.weight", "shape": ["hidden_size", "width"], "tp": 1, "megatron": "linear_fc2.weight"}
    return {"mlp": [*tensors, {"megatron": "linear_fc1.weight", "view": view, "tp": 0}, down]}


def norms(first, second):
    tensors = [{"hub": f"{name}_layernorm.weight", "shape": ["hidden_size"]} for name in ("input", "post_attention")]
    views = {"input_layernorm.weight": first, "pre_mlp_layernorm.weight": second}
    return {"norms": tensors + [{"megatron": name, "view": view} for name, view in views.items()]}


INPUT, POST = "'input_layernorm.weight'", "'post_attention_layernorm.weight'"
WRONG = {
    "swapped": (mlp("['up_proj.weight', 'gate_proj.weight']"), "linear_fc1.weight: .* different places of .*up_proj"),
    "alternating": (mlp("join('gate_proj.weight', 'up_proj.weight', groups=4)"), "different places of .*gate_proj"),
    "misnamed": (norms(POST, INPUT), "the family puts it in .*post_attention_layernorm.weight, and Bridge in .*input"),
    "shifted": (norms(f"add({INPUT}, -1)", POST), "the family adds 1 to it to make .*input_layernorm.weight"),
}


@pytest.fixture
def logged(caplog):
    """Describes a trainer, and returns what reshard has logged."""

    def run(trainer, **changes):
        caplog.clear()
        with caplog.at_level(logging.DEBUG, "reshard"):
            describe(trainer, **changes)
        return "".join(record.getMessage() for record in caplog.records if record.name == "reshard")

    return run


@slow
@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_5_moe", "gpt_oss", "glm4_moe_lite"])
def test_built_in_families_are_confirmed(name, tmp_path, logged):
    hub_models.write(model := hub_models.MODELS[name], tmp_path)
    parallel = Parallel(tp=2, ep=2 if "experts" in str(model.config) else 1)
    assert all("confirms" in text for text in bridged.run(logged, tmp_path, parallel))


def test_a_wrong_family_is_caught_and_a_right_one_is_confirmed(tmp_path, monkeypatch, logged):
    hub_models.write(Model("Qwen3ForCausalLM", DECODER), tmp_path)
    for name, (blocks, _) in WRONG.items():
        family = dict(format="reshard-families", version=2, model_type=name, like="qwen3", blocks=blocks)
        (tmp_path / f"{name}.json").write_text(json.dumps(family))
    monkeypatch.setenv("RESHARD_FAMILIES", ":".join(str(tmp_path / f"{name}.json") for name in WRONG))

    def check(trainer):
        for name, (_, message) in WRONG.items():
            assert_refused(trainer, f"disagree about .*{message}.* Set {CHOICE}", model_type=name)
        assert "confirms" in logged(trainer)
        unchecked = logged(trainer, model_type="swapped", architectures=["NewForCausalLM"])
        assert "has not checked" in unchecked and "confirms" not in unchecked
        for choice in "family", "bridge":
            with mock.patch.dict(os.environ, {CHOICE: choice}):
                assert not logged(trainer, model_type="swapped")
        with mock.patch.dict(sys.modules, {"megatron.bridge.models.conversion.auto_bridge": None}):
            assert "has not checked the model's family: it raised ModuleNotFoundError" in logged(trainer)
        with mock.patch.object(Qwen3Bridge, "maybe_modify_converted_hf_weight", divide_by_the_loaded_norm):
            assert_refused(trainer, "disagree about output_layer.weight: Bridge changes its values")

        # Another framework builds the model from Megatron-Core's own config, with its rows in any order.
        model = trainer.chunks[0].module
        built, model.config = model.config, object.__new__(TransformerConfig)
        vars(model.config).update(vars(built))
        assert "so the family is used" in logged(trainer, model_type="swapped")
        assert_refused(trainer, "no family describes .*Bridge has not built the model", model_type="new")

    bridged.run(check, tmp_path, Parallel(tp=2))
