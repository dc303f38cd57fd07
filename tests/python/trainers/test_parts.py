"""A trainer that holds part of the engine's model, and the Sender's `exclude` and `rename`."""

import logging
import subprocess

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.distributed.fsdp import fully_shard

import reshard
import shrinking
from jobs import PROGRAM, Job, assert_same_bits, run
from reshard._trainers.torch.module import ModuleSink
from toys import alone, failure_of, module

GEMMA, GEMMA_TEXT = "Gemma3ForConditionalGeneration", "Gemma3ForCausalLM"
GEMMA_TOWER = ("multi_modal_projector", "vision_tower")


def models(whole=GEMMA, text=GEMMA_TEXT):
    config = shrinking.config_of(whole)
    return shrinking.build(text, config.text_config, 1), shrinking.build(whole, config)


def state_of(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def send(trainer, engine, **arguments):
    with reshard.Sender(trainer, "127.0.0.1:0", **arguments) as sender, reshard.Receiver(engine, sender.address):
        return sender.send(1)


def received(trainer, **arguments):
    with reshard.Sender(trainer, "127.0.0.1:0", **arguments) as sender:
        receiver = reshard.TensorReceiver(sender.address)
        sending = sender.send(1, blocking=False)
        return {name: tensor.clone() for group in receiver.receive() for name, tensor in group}, sending.result()


@pytest.mark.parametrize(
    ("whole", "text", "left"),
    [
        (GEMMA, GEMMA_TEXT, GEMMA_TOWER),
        ("Qwen3_5MoeForConditionalGeneration", "Qwen3_5MoeForCausalLM", ("model.visual",)),
    ],
)
def test_a_language_model_updates_its_part(whole, text, left, address, caplog):
    trained, model = models(whole, text)
    nested = {name.replace("model.", "model.language_model.", 1): one for name, one in state_of(trained).items()}
    wanted = state_of(model) | nested

    def trainer(rank):
        with reshard.Sender(fully_shard(trained), address) as sender, caplog.at_level(logging.WARNING, "reshard"):
            report = sender.send(1)
        assert (f"Updates leave {', '.join(left)} unchanged" in caplog.text) == (rank == 0)
        return report

    def engine(rank):
        with reshard.Receiver(model, address) as receiver:
            assert receiver.receive().left_unchanged == receiver.audit().skipped == left
        assert_same_bits(model.state_dict(), wanted)
        return received(models(whole, text)[0])[1].digest

    (report, _), (digest,) = run(Job(trainer, 2), Job(engine, distributed=False))
    assert (report.left_unchanged, report.digest) == (left, digest)


def test_a_trainer_that_lacks_anything_else_is_refused():
    def test():
        def without(path, whole):
            model = models()[whole]
            parent, _, name = path.rpartition(".")
            delattr(model.get_submodule(parent), name)
            return model

        engine = models()[1]
        before = state_of(engine)
        for path, whole, phrase in [
            ("model.layers.3", False, "layers.3."),
            ("model.norm.weight", False, "model.norm.weight"),
            ("model.multi_modal_projector", True, "multi_modal_projector"),
            ("model.vision_tower.post_layernorm.bias", True, "post_layernorm.bias"),
        ]:
            failure = failure_of(lambda: send(without(path, whole), engine))  # noqa: B023
            assert failure.startswith("InputError") and phrase in failure
        assert_same_bits(engine.state_dict(), before)

        # A name is no evidence, without a config that tells of the tower.
        plain = module(w=torch.zeros(2), vision_scale=torch.zeros(2))
        assert "vision_scale" in failure_of(lambda: send(module(w=torch.ones(2)), plain))

    alone(test)


@pytest.mark.parametrize("staged", [False, True])
def test_an_engine_without_weights_is_not_made_whole(staged):
    class Sleeper(ModuleSink):
        is_awake = True

        def has_weights(self):
            return self.is_awake

    def test():
        trainer, engine = models()
        sink = Sleeper(engine)
        with reshard.Sender(trainer, "127.0.0.1:0") as sender:
            receiver = reshard.Receiver(sink, sender.address, staged=staged)
            sender.send(1)
            receiver.receive()
            sink.is_awake = False
            if staged:
                assert "has lost its weights" in failure_of(receiver.swap)
            assert "does not send multi_modal_projector, vision_tower" in failure_of(lambda: sender.send(2))
            assert receiver.version is None

    alone(test)


def test_a_part_does_not_repair_what_a_whole_update_has_broken(address):
    class Failing(ModuleSink):
        fails = True

        def commit(self, version):
            if self.fails:
                raise RuntimeError("out of memory")

    def test():
        trainer, engine = models()
        sink = Failing(engine)

        def update(model):
            with reshard.Sender(model, address) as sender:
                sender.send(1)

        receiver = reshard.Receiver(sink, address)
        assert "out of memory" in failure_of(lambda: update(models()[1]))
        sink.fails = False
        assert "has lost its weights" in failure_of(lambda: update(trainer))
        update(models()[1])
        update(trainer)
        assert receiver.version == 1

    alone(test)


def test_exclude_and_rename_mean_what_they_do_in_the_program(tmp_path):
    names = ["policy.a", "policy.b1", "policy.b2", "v_head.w", "score.w", "policy_c"]
    tensors = {name: torch.full((2, 2), float(place)) for place, name in enumerate(names)}
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / "config.json").write_text('{"model_type": "toy"}')
    save_file(tensors, tmp_path / "in" / "model.safetensors")
    exclude, rename = ["*.b[!1]", "score.?"], {"policy.": "", "v_head.": "score.", "policy": "other"}
    flags = [f"--exclude={one}" for one in exclude] + [f"--rename={old}={new}" for old, new in rename.items()]
    subprocess.run([PROGRAM, "convert", tmp_path / "in", "--to", "hf", "-o", tmp_path / "out", *flags], check=True)

    class Stage(reshard.Source):
        def __init__(self, rank):
            self.tensors = {name: tensors[name] for name in names[rank::2]}

        def describe(self):
            return [reshard.Buffer.holding(name, one.shape, one.dtype) for name, one in self.tensors.items()]

        def acquire(self, version):
            return list(self.tensors.values())

    def both(rank):
        def update(**arguments):
            with reshard.Sender(Stage(rank), "127.0.0.1:0", **arguments) as sender:
                receiver = reshard.TensorReceiver(sender.address, rank=rank, world_size=2)
                sender.connect()
                sender.send(1, blocking=False)
                return {name: tensor.clone() for group in receiver.receive() for name, tensor in group}

        got = update(exclude=exclude, rename=rename)
        assert sorted(got) == ["a", "b1", "other_c", "score.w"]
        assert_same_bits(got, load_file(tmp_path / "out" / "model.safetensors"))
        for arguments, phrase in [
            ({"exclude": ["critic.*"]}, "no tensor matches the pattern 'critic.*'"),
            ({"exclude": ["*"]}, "leaves no tensor"),
            ({"exclude": "v_head.*"}, "exclude must be a list"),
            ({"rename": ["a=b"]}, "rename must map"),
            ({"rename": {"critic.": ""}}, "no tensor is left with the prefix 'critic.'"),
            ({"rename": {"v_head.": "score."}}, "renaming gives both"),  # They are on different ranks.
            ({"exclude": [names[rank]]}, "ranks 0 and 1 were given different values"),
        ]:
            failure = failure_of(lambda: update(**arguments))  # noqa: B023
            assert failure.startswith("InputError") and phrase in failure, failure

    run(Job(both, 2))


def test_a_part_of_the_engines_stack_cannot_be_excluded():
    def test():
        name = "Qwen3MoeForCausalLM"
        trainer, engine = (shrinking.build(name, shrinking.config_of(name), seed) for seed in (0, 1))
        with pytest.raises(reshard.InputError, match=r"with the excluded .*\.experts\.0\..*exclude both or neither"):
            send(trainer, engine, exclude=["*.experts.0.*"])
        assert send(trainer, engine, exclude=["*.experts.*"]).left_unchanged

    alone(test)


def test_what_is_excluded_stays_in_the_engine_and_ties_and_adapters_follow():
    def test():
        import peft

        (trainer, _), (engine, _) = models(), models()
        engine.model.norm.weight.data.zero_()
        assert send(trainer, engine, exclude=["model.norm.*"]).left_unchanged == ("model.norm.weight",)
        assert not engine.model.norm.weight.any()

        got, _ = received(trainer, exclude=["*.embed_tokens.*"])
        assert "model.embed_tokens.weight" not in got and torch.equal(got["lm_head.weight"], trainer.lm_head.weight)

        adapted = peft.get_peft_model(trainer, peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
        merged, _ = received(adapted)
        got, _ = received(adapted, exclude=["*.0.self_attn.q_proj.weight"], rename={"model.": "m."})
        del merged["model.layers.0.self_attn.q_proj.weight"]
        assert_same_bits(got, {name.replace("model.", "m."): tensor for name, tensor in merged.items()})

    alone(test)
