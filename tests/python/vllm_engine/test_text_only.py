"""A trainer that holds only the language model of what the real vLLM serves."""

import vllm_ranks  # noqa: F401

# isort: split
import pytest

import reshard
import shrinking
from jobs import Job, assert_same_bits, free_address, run
from toys import failure_of
from vllm_ranks import OPTIONS, configure, fresh_load, send, step, tensors_of, workers

ROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 1.0, "mrope_section": [2, 1, 1]}


@pytest.mark.parametrize(
    ("family", "changes", "left"),
    [
        ("Gemma3", {"vision_config": {"vision_use_head": False}}, ("multi_modal_projector", "vision_tower")),
        ("Qwen3_5Moe", {"text_config": {"rope_parameters": ROPE}}, ("visual",)),
    ],
)
def test_a_language_model_updates_its_part_until_the_rest_is_lost(family, changes, left, tmp_path):
    name = f"{family}ForConditionalGeneration"
    config = shrinking.config_of(name, **changes)
    trainers = [shrinking.build(f"{family}ForCausalLM", config.text_config, seed) for seed in (1, 2)]
    whole = shrinking.build(name, config)
    shrinking.save_as_published(whole, tmp_path / "start")
    for version, trainer in enumerate(trainers):
        shrinking.save_as_published(shrinking.with_language_model(whole, trainer), tmp_path / str(version))
    other = shrinking.build(name, config, 3)
    shrinking.save_as_published(other, tmp_path / "other")
    addresses = [free_address() for _ in range(5)]

    def train(rank):
        def update(model, address, **arguments):
            with reshard.Sender(model, address, options=OPTIONS, **arguments) as sender:
                return sender.send(0)

        assert (
            update(trainers[0], addresses[0]).left_unchanged == update(trainers[1], addresses[1]).left_unchanged == left
        )
        failure = failure_of(lambda: update(trainers[0], addresses[2], exclude=["*.3.self_attn.k_proj.*"]))
        assert "with an excluded tensor in language_model.model.layers.3.self_attn.qkv_proj.weight" in failure
        assert f"does not send {', '.join(left)}" in failure_of(lambda: update(trainers[0], addresses[3]))
        assert update(other, addresses[4]).left_unchanged == ()

    def engine(worker):
        def assert_has(folder):
            model = worker.model_runner.get_model()
            assert_same_bits(tensors_of(model), tensors_of(fresh_load(worker, tmp_path / folder)))

        for version, level in enumerate((3, 2)):
            worker.reshard_receive(addresses[version], level=level, check=True)
            assert_has(str(version))
        failure_of(lambda: worker.reshard_receive(addresses[2]))
        assert_has("1")
        worker.sleep(2)
        worker.wake_up(["weights"])
        failure_of(lambda: worker.reshard_receive(addresses[3]))
        assert step(worker, "status").weights != "valid"
        worker.reshard_receive(addresses[4])
        assert_has("other")

    run(Job(train, distributed=False), workers(configure(tmp_path / "start", tp=2), engine))


def test_an_engine_that_started_without_its_tower_may_sleep(tmp_path, address):
    name = "Qwen3_5ForConditionalGeneration"
    config = shrinking.config_of(name, text_config={"rope_parameters": ROPE})
    whole, trainer = shrinking.build(name, config), shrinking.build("Qwen3_5ForCausalLM", config.text_config, 1)
    shrinking.save_as_published(whole, tmp_path / "start")
    shrinking.save_as_published(shrinking.with_language_model(whole, trainer), tmp_path / "trained")

    def engine(worker):
        worker.sleep(2)
        worker.wake_up(["weights"])
        worker.reshard_receive(address)
        assert_same_bits(
            tensors_of(worker.model_runner.get_model()), tensors_of(fresh_load(worker, tmp_path / "trained"))
        )

    engines = workers(configure(tmp_path / "start", language_model_only=True), engine)
    ((report,),), _ = run(Job(lambda rank: send(trainer, address, [1]), distributed=False), engines)
    assert report.left_unchanged == ()
