"""What is refused, and what is left to verl."""

import contextlib
from unittest import mock

import pytest

from actors import ActorError
from verl_jobs import (
    AWAKE,
    FSDP2,
    PLUG_IN,
    SGLANG,
    STANDALONE,
    STOCK_VLLM,
    VLLM,
    job,
    make_model,
    setting,
)

# isort: split
from verl.workers.rollout.sglang_rollout import sglang_rollout
from verl.workers.rollout.vllm_rollout import ServerAdapter

LORA = "model.lora_rank=4"


@pytest.fixture
def model(tmp_path):
    return make_model(tmp_path / "model", "qwen2", tie_word_embeddings=True)


async def given_to_verl(worker, adapter=ServerAdapter):
    """What verl's own adapter gets in an update: the last tensor's name, and whether it is an adapter's."""
    given = []

    async def note(self, weights, peft_config, **_):
        given.append(([name for name, _ in weights][-1], peft_config is not None))

    with mock.patch.object(adapter, "update_weights", note):
        await worker.update_weights(global_steps=1)
    return given[-1]


@pytest.mark.parametrize(
    ("overrides", "name", "is_adapter"),
    [
        (["rollout.quantization=fp8", setting("level", 1)], "lm_head.weight", False),
        (["+rollout.engine_kwargs.vllm.quantization=fp8"], "lm_head.weight", False),
        (["model.mtp.enable=true"], "lm_head.weight", False),
        ([LORA], "base_model.model.model.layers.1.mlp.down_proj.lora_B.weight", True),
    ],
)
def test_is_left_to_verl(model, overrides, name, is_adapter):
    with job(model, *PLUG_IN, *FSDP2, *VLLM, AWAKE, *overrides, ranks=1, tp=1, replicas=0) as run:
        assert run.trainers.apply(given_to_verl) == [(name, is_adapter)]


async def reasons_for_level_1(worker, cases):
    """For each of vLLM's arguments, the last tensor that verl's adapter gets, and the warning."""
    rollout, found = worker.rollout, []
    launch, rollout._heeding_answers = rollout._launch, contextlib.nullcontext  # It has no server.
    for arguments in cases:
        rollout._launch, rollout._explained = {**launch, **arguments}, False
        with mock.patch("reshard.verl._rollout.log") as log:
            name, _ = await given_to_verl(worker)
        found.append((name, *log.warning.call_args.args[1:]))
    return found


def test_what_vllms_workers_would_refuse_goes_at_level_1(model):
    cases = {
        "enable_eplb is set": {"enable_eplb": True},
        "cpu_offload_gb is set": {"cpu-offload-gb": 4},
        "offload_group_size is set": {"offload_group_size": 2},
        "enable_lora is set": {"enable_lora": True},
        "from a cache": {"load_format": "ipc_cache"},
        "Humming": {"moe_backend": "humming"},
    }
    with job(model, *PLUG_IN, *FSDP2, *VLLM, AWAKE, ranks=1, tp=1, replicas=0) as run:
        [found] = run.trainers.apply(reasons_for_level_1, list(cases.values()))
    for wanted, (name, level, why) in zip(cases, found, strict=True):
        assert (name, level) == ("lm_head.weight", "at level 1") and wanted in why


def test_fp8_is_left_to_verl_if_sglang_cannot_have_level_3(model):
    overrides = [*SGLANG, "rollout.quantization=fp8", "+rollout.engine_kwargs.sglang.enable_eplb=true"]
    with job(model, *PLUG_IN, *FSDP2, AWAKE, *overrides, ranks=1, tp=1, replicas=0) as run:
        assert run.trainers.apply(given_to_verl, sglang_rollout.ServerAdapter) == [("lm_head.weight", False)]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([*PLUG_IN, *VLLM, setting("levle", 3)], "has no key 'levle'"),
        ([*PLUG_IN, *VLLM, setting("level", 4)], "level is 4, but must be 1, 2 or 3"),
        ([*PLUG_IN, *STOCK_VLLM, setting("level", 2)], "worker_extension_cls is not reshard.verl.vllm.WorkerExtension"),
        ([*PLUG_IN, *VLLM, setting("level", 2), "rollout.quantization=fp8"], "only level 3 quantizes to FP8"),
        (
            [
                *PLUG_IN,
                *VLLM,
                setting("level", 3),
                LORA,
                "model.lora.merge=true",
                "model.target_modules=[embed_tokens]",
            ],
            "cannot be had: .* cannot be merged in shards: .* is tied",
        ),
        ([*PLUG_IN, *VLLM, setting("staged", True)], "staged needs the backend reshard"),
        ([*PLUG_IN, *STOCK_VLLM, setting("audit", True)], "audit needs level 3, .*worker_extension_cls"),
        ([*PLUG_IN, *VLLM, setting("audit", True), setting("digest", False)], "audit compares digests"),
        ([*PLUG_IN, *VLLM, setting("level", 3), LORA], "cannot be had: LoRA is served as an adapter"),
        ([*PLUG_IN, *VLLM, *STANDALONE, LORA], "cannot send LoRA adapters"),
        ([*VLLM, *STANDALONE], "needs actor_rollout_ref.model.external_lib=reshard.verl"),
    ],
)
def test_is_refused(model, overrides, message):
    refusal = pytest.raises(ActorError, match=f"InputError: .*{message}")
    with job(model, *FSDP2, AWAKE, *overrides, ranks=1, tp=1, replicas=0) as run, refusal:
        run.manager.update_weights(1)
