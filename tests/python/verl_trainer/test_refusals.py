"""What is refused, what is left to verl, and what a failure leaves behind."""

import os
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from actors import ActorError, get
from verl_jobs import FSDP2, PLUG_IN, SGLANG, STANDALONE, STOCK_SGLANG, STOCK_VLLM, VLLM, job, make_model, setting

# isort: split
from sglang.srt.managers.scheduler import Scheduler
from verl.workers.rollout.vllm_rollout import ServerAdapter

from reshard._tracing import EngineSink

LORA = "model.lora_rank=4"
AWAKE = "rollout.free_cache_engine=false"


@pytest.fixture
def model(tmp_path):
    return make_model(tmp_path / "model", "qwen2")


async def given_to_verl(worker):
    """What verl's own adapter gets in an update: the last tensor's name, and whether it is an adapter's."""
    given = []

    async def note(self, weights, peft_config, **_):
        given.append(([name for name, _ in weights][-1], peft_config is not None))

    with mock.patch.object(ServerAdapter, "update_weights", note):
        await worker.update_weights(global_steps=1)
    return given[-1]


@pytest.mark.parametrize(
    ("override", "name", "is_adapter"),
    [
        ("rollout.quantization=fp8", "lm_head.weight", False),
        ("+rollout.engine_kwargs.vllm.quantization=fp8", "lm_head.weight", False),
        ("model.mtp.enable=true", "lm_head.weight", False),
        (LORA, "base_model.model.model.layers.1.mlp.down_proj.lora_B.weight", True),
    ],
)
def test_is_left_to_verl(model, override, name, is_adapter):
    with job(model, *PLUG_IN, *FSDP2, *VLLM, AWAKE, override, ranks=1, tp=1, replicas=0) as run:
        assert run.trainers.apply(given_to_verl) == [(name, is_adapter)]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([*PLUG_IN, *VLLM, setting("levle", 3)], "has no key 'levle'"),
        ([*PLUG_IN, *VLLM, setting("level", 4)], "level is 4, but must be 1, 2 or 3"),
        ([*PLUG_IN, *STOCK_VLLM, setting("level", 2)], "worker_extension_cls is not reshard.verl.vllm.WorkerExtension"),
        ([*PLUG_IN, *VLLM, setting("level", 3), "rollout.quantization=fp8"], "cannot be had: the rollout is quantized"),
        (
            [*PLUG_IN, *VLLM, setting("level", 3), LORA, "model.lora.merge=true"],
            "cannot be had: .* LoRA must be merged",
        ),
        ([*PLUG_IN, *VLLM, setting("level", 3), LORA], "cannot be had: LoRA is served as an adapter"),
        ([*PLUG_IN, *VLLM, *STANDALONE, LORA], "cannot send LoRA adapters"),
        ([*VLLM, *STANDALONE], "needs actor_rollout_ref.model.external_lib=reshard.verl"),
    ],
)
def test_is_refused(model, overrides, message):
    refusal = pytest.raises(ActorError, match=f"InputError: .*{message}")
    with job(model, *FSDP2, AWAKE, *overrides, ranks=1, tp=1, replicas=0) as run, refusal:
        run.manager.update_weights(1)


def test_a_failed_flush_sets_no_version(model):
    def break_the_flush():
        Scheduler.flush_cache = lambda *_, **__: False

    with job(model, *PLUG_IN, *FSDP2, *STOCK_SGLANG, AWAKE, ranks=1, tp=1, replicas=0) as run:
        replica = run.add_replica(before=break_the_flush)
        with pytest.raises(ActorError, match=r"SystemError: .* failed /flush_cache"):
            run.manager.update_weights(1)
        assert replica.events()[-3:] == ["end_weight_update", "flush_cache", "update_weight_version"]
        assert replica.running.version() == "incomplete"


@pytest.mark.parametrize("placement", [[], STANDALONE], ids=["colocated", "standalone"])
@pytest.mark.parametrize("engine", [SGLANG, VLLM], ids=["sglang", "vllm"])
def test_a_failure_part_way_is_repaired_by_the_next_update(model, engine, placement):
    fault = model.parent / "fault"

    def commit(sink, version, original=EngineSink.commit):
        assert not fault.exists(), "a fault"
        original(sink, version)

    EngineSink.commit = commit
    os.environ["RESHARD_TOKEN"] = "a-secret-word"
    with job(model, *PLUG_IN, *FSDP2, *engine, *placement, AWAKE) as run:
        (replica,) = run.manager.replicas
        run.update()
        replica.events()
        fault.touch()
        errors = []

        def get_all(references):
            errors.extend(str(error) for one in references if (error := one.exception(60)))
            return get(references)

        with mock.patch("ray.get", get_all), pytest.raises(ActorError, match="a fault"):
            run.update()
        assert any("are incomplete until an update succeeds" in error for error in errors)
        assert not {"step=2", "resume_generation"} & set(replica.events())
        fault.unlink()
        run.update()
        run.assert_engines_hold_the_weights()
        assert engine is VLLM or replica.running.version() == "3"


def break_vllms_flush(server):
    server.engine.can_flush = False


@pytest.mark.parametrize("engine", [VLLM, STOCK_VLLM], ids=["level 3", "level 1"])
def test_a_flush_that_vllm_turns_down_sets_no_version(model, engine):
    with job(model, *PLUG_IN, *FSDP2, *engine, AWAKE, ranks=1, tp=1) as run:
        (replica,) = run.manager.replicas
        replica.server.apply(break_vllms_flush).result()
        with pytest.raises(ActorError, match="SystemError: vLLM could not flush"):
            run.manager.update_weights(1)
        assert replica.events()[-1] == "flush"
        replica.server.clear_kv_cache.remote().result()  # verl's own calls are as they were.


def test_level_1_checks_every_tensor_before_it_sends_one(model):
    overrides = [*STOCK_SGLANG, AWAKE, setting("level", 1)]
    with job(model, *PLUG_IN, *FSDP2, *overrides, tp=2) as run:
        run.trainers.apply(getattr, "rank")  # They have loaded the model.
        file = model / "model.safetensors"
        save_file(load_file(file) | {"model.extra.weight": torch.ones(1)}, model / "new")
        (model / "new").rename(file)
        for result in run.trainers.update_weights(global_steps=1):
            with pytest.raises(ActorError, match=r"has model\.extra\.weight, but the trainer does not"):
                result.result(60)
        assert run.manager.replicas[0].events() == []


def test_an_engine_that_cannot_be_called_is_not_waited_for(model):
    with job(model, PLUG_IN[0], setting("timeout", 3600), *FSDP2, *VLLM, AWAKE, ranks=1, tp=1, replicas=0) as run:
        run.cluster.start("vllm_server_0_0", object)
        with pytest.raises(ActorError, match="no attribute '__ray_call__'"):
            run.manager.update_weights(1)
