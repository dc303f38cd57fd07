"""After each of two updates, every engine rank equals a fresh load of what verl itself gathers."""

import os
from pathlib import Path

import pytest

from verl_jobs import (
    FSDP1,
    FSDP2,
    MEGATRON,
    PLUG_IN,
    SGLANG,
    STANDALONE,
    STOCK_SGLANG,
    STOCK_VLLM,
    VLLM,
    job,
    make_model,
    setting,
)

# isort: split
import vllm

from cpu_sglang import as_noted
from reshard._staged import StagedSink

TIED = dict(family="qwen2", tie_word_embeddings=True)
EXPERTS = dict(family="qwen3_moe", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=64, head_dim=32)
NOT_IN_OUR_TABLE = dict(family="granite", tie_word_embeddings=True)
# In fp32, the embedding and the head have 0.73 MiB each, and the layers between them 0.27 MiB.
TWO_GROUPS = dict(family="qwen2", vocab_size=3000, tie_word_embeddings=False)
ONE_MIB = "rollout.checkpoint_engine.update_weights_bucket_megabytes=1"
TP2 = "actor.megatron.tensor_model_parallel_size=2"
PP2 = "actor.megatron.pipeline_model_parallel_size=2"
BLOCKS = dict(hidden_size=256, intermediate_size=256, num_hidden_layers=1)
FP8 = "rollout.quantization=fp8"
MERGED_LORA = ["model.lora_rank=4", "model.lora.merge=true"]


def sglang_writing(count):
    return as_noted(["begin_weight_update", *["update_weights_from_tensor"] * count, "end_weight_update"])


def sglang_calls(count):
    return as_noted(["update_weight_version", *sglang_writing(count), "flush_cache", "update_weight_version"])


def vllm_calls(method):
    return [method, "flush"]


@pytest.mark.parametrize(
    ("model", "overrides", "tp", "calls", "exported"),
    [
        pytest.param(
            EXPERTS,
            [*FSDP2, *VLLM, setting("check", True)],
            2,
            vllm_calls("receive:3"),
            False,
            id="fsdp2-vllm-3",
        ),
        pytest.param(
            TIED, [*FSDP1, *SGLANG, setting("check", True)], 1, sglang_calls(1), False, id="fsdp1-two-sglangs-3"
        ),
        pytest.param(
            TIED | BLOCKS, [*MEGATRON, TP2, *SGLANG, FP8], 2, sglang_calls(1), False, id="megatron-fp8-sglang-3"
        ),
        pytest.param(TWO_GROUPS, [*FSDP2, *STOCK_SGLANG, ONE_MIB], 2, sglang_calls(2), False, id="fsdp2-sglang-2"),
        pytest.param(NOT_IN_OUR_TABLE, [*MEGATRON, PP2, *VLLM], 2, vllm_calls("receive:2"), True, id="exporter-vllm-2"),
        pytest.param(
            TWO_GROUPS, [*FSDP1, *SGLANG, ONE_MIB, setting("level", 1)], 2, sglang_calls(2), True, id="fsdp1-sglang-1"
        ),
    ],
)
def test_colocated(tmp_path, model, overrides, tp, calls, exported):
    is_vllm = "flush" in calls
    weights, kv_cache = ("wake:weights", "wake:kv_cache") if is_vllm else ["resume_memory_occupation"] * 2
    with job(make_model(tmp_path / "model", **model), *PLUG_IN, *overrides, tp=tp, replicas=2 // tp) as run:
        sizes = []
        for step in (1, 2):
            run.update()
            assert run.exported() == exported
            for replica in run.manager.replicas:
                assert replica.events() == [weights, *calls, f"step={step}", kv_cache]
            run.assert_engines_hold_the_weights()
            if setting("level", 1) not in overrides:
                metrics = run.metrics_of_next_step()
                assert (metrics["loss"], metrics["reshard/version"], metrics["reshard/replicas"]) == (1, step, 2 // tp)
                assert run.metrics_of_next_step() == {"loss": 1}
                sizes.append(metrics["reshard/bytes_sent"])
        if setting("check", True) in overrides:
            assert sizes[0] > 2 * sizes[1]  # The whole tensors came too, for the engine's own loader.


@pytest.mark.parametrize(
    ("model", "overrides", "calls", "exported"),
    [
        pytest.param(EXPERTS, [*FSDP2, *SGLANG], sglang_calls(1), False, id="fsdp2-sglang-3"),
        pytest.param(TIED, [*FSDP2, *MERGED_LORA, *STOCK_SGLANG], sglang_calls(1), False, id="lora-sglang-2"),
        pytest.param(
            TIED | BLOCKS, [*FSDP1, *MERGED_LORA, FP8, *VLLM], vllm_calls("receive:3"), False, id="lora-fp8-vllm-3"
        ),
        pytest.param(NOT_IN_OUR_TABLE, [*MEGATRON, *VLLM], vllm_calls("receive:2"), True, id="exporter-vllm-2"),
        pytest.param(
            TIED, [*MEGATRON, PP2, *STOCK_VLLM], vllm_calls("update_weights_from_ipc"), False, id="megatron-vllm-1"
        ),
    ],
)
def test_standalone(tmp_path, model, overrides, calls, exported):
    with job(make_model(tmp_path / "model", **model), *PLUG_IN, *STANDALONE, *overrides) as run:
        for step in (1, 2):
            metrics = run.update()
            assert metrics["reshard/bytes_sent"] > 0
            assert (metrics["reshard/connect_seconds"] > 0) == (step == 1)
            assert run.exported() == exported
            order = ["abort", "release_kv_cache", *calls, f"step={step}", "resume_kv_cache", "resume_generation"]
            assert run.manager.replicas[0].events() == order
            run.assert_engines_hold_the_weights()


@pytest.mark.parametrize("placement", [[], STANDALONE], ids=["colocated", "standalone"])
def test_a_vllm_that_is_too_old_gets_level_1(tmp_path, placement):
    vllm.__version__ = "0.24.0"
    with job(make_model(tmp_path / "model", **TIED), *PLUG_IN, *FSDP2, *VLLM, *placement, ranks=1, tp=1) as run:
        run.update()
        assert "update_weights_from_ipc" in run.manager.replicas[0].events()
        run.assert_engines_hold_the_weights()


def test_replicas_come_and_go(tmp_path):
    folder = make_model(tmp_path / "model", **TIED)
    with job(folder, *PLUG_IN, *STANDALONE, *FSDP1, *VLLM, setting("check", True), tp=1) as run:
        sizes = []

        def connects():
            metrics = run.update()
            sizes.append(metrics["reshard/bytes_sent"])
            run.assert_engines_hold_the_weights()
            return metrics["reshard/connect_seconds"] > 0

        assert [connects(), connects(), connects()] == [True, True, False]  # The first connection is for the check.
        assert sizes[0] > 2 * sizes[1]  # The whole tensors came too, for the engine's own loader.
        first, second = run.manager.replicas[0], run.add_replica()
        assert connects()
        run.manager.remove_replicas([second])
        assert connects()
        run.manager.remove_replicas([first])
        run.manager.add_replicas([second])
        assert [connects(), connects()] == [True, False]


def drop_the_last_weight(worker):
    worker.get_model().model.norm.weight.data.zero_()


def drop_a_weight_with_the_cache(server):
    """As if the memory of the others had come back just as it was. The audit would find it."""
    server.release_kv_cache = lambda: server.engine.workers[0].apply(drop_the_last_weight)


@pytest.mark.parametrize("engine", [SGLANG, VLLM], ids=["sglang", "vllm"])
def test_a_staged_delta_arrives_before_the_pause_and_is_audited(tmp_path, engine):
    def commit(sink, version, original=StagedSink.commit):
        original(sink, version)
        with (tmp_path / "staged").open("a") as file:
            print("abort" in Path(os.readlink(tmp_path / "log")).read_text(), file=file)

    StagedSink.commit = commit
    settings = [setting(name, True) for name in ("staged", "delta", "audit")]
    with job(make_model(tmp_path / "model", **TIED), *PLUG_IN, *STANDALONE, *FSDP2, *engine, *settings) as run:
        (replica,) = run.manager.replicas
        (tmp_path / "log").symlink_to(replica.log)
        call = sglang_writing(1)
        connecting = ["listen"] if engine is VLLM else ["pause_generation", *call, "continue_generation"]
        swap, audit = (["forget", "swap", "flush"], ["audit"]) if engine is VLLM else (sglang_calls(1), call)
        sizes = []
        for step in (1, 2):
            sizes.append(run.update()["reshard/bytes_sent"])
            pause = ["abort", "release_kv_cache", *swap, f"step={step}", "resume_kv_cache", *audit, "resume_generation"]
            assert replica.events() == connecting * (step == 1) + pause
            run.assert_engines_hold_the_weights()
        assert (tmp_path / "staged").read_text().split() == ["False"] * 4
        if engine is VLLM:
            replica.server.apply(drop_a_weight_with_the_cache).result()
        assert run.manager.update_weights(3)["reshard/bytes_sent"] < sizes[0] / 20  # Nothing has changed.
