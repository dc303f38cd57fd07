"""What is refused, and what is left to verl."""

from unittest import mock

import pytest

from actors import ActorError
from verl_jobs import (
    AWAKE,
    FSDP2,
    PLUG_IN,
    STANDALONE,
    STOCK_VLLM,
    VLLM,
    job,
    make_model,
    setting,
)

# isort: split
from verl.workers.rollout.vllm_rollout import ServerAdapter

LORA = "model.lora_rank=4"


@pytest.fixture
def model(tmp_path):
    return make_model(tmp_path / "model", "qwen2", tie_word_embeddings=True)


async def given_to_verl(worker):
    """What verl's own adapter gets in an update: the last tensor's name, and whether it is an adapter's."""
    given = []

    async def note(self, weights, peft_config, **_):
        given.append(([name for name, _ in weights][-1], peft_config is not None))

    with mock.patch.object(ServerAdapter, "update_weights", note):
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
