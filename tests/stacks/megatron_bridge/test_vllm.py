"""From live Megatron into vLLM's own parameters. Each worker then equals a fresh load of what Bridge exports."""

import vllm_ranks  # noqa: F401

# isort: split
import shutil
from dataclasses import replace

import pytest
from safetensors.torch import save_file

import hub_models
import reshard
from bridged import Parallel, Trainer
from hub_models import MODELS
from jobs import Job
from vllm_ranks import OPTIONS, update_twice

# The trainer's sizes, and the engine's.
QUICK = {
    "qwen3_5_moe": (Parallel(tp=2, ep=2), dict(tp=2)),
    "gpt_oss": (Parallel(tp=2, ep=2), dict(tp=2)),
}
SLOW = {
    "qwen3_5": (Parallel(tp=2, pp=2), dict(tp=1)),
    "qwen3_next": (Parallel(ep=2), dict(tp=2)),
    "qwen3_vl_moe": (Parallel(tp=2, etp=2), dict(tp=2, ep=True)),
    "nemotron_h_latent": (Parallel(tp=2, ep=2), dict(tp=1)),
    "glm4_moe_lite": (Parallel(tp=2, ep=2), dict(tp=1)),
    "mimo": (Parallel(tp=2), dict(tp=1, trust_remote_code=True)),
    "gemma3": (Parallel(tp=2), dict(tp=1)),
    "gemma4_moe": (Parallel(tp=2, ep=2), dict(tp=1)),
    "gemma4_small": (Parallel(tp=2), dict(tp=1)),
}
COMPUTED = {"nemotron_h_latent": ["backbone.layers.0.mixer.A_log"]}  # vLLM's loader computes with it.


@pytest.mark.parametrize("name", [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW)])
def test_shard_to_shard(name, tmp_path, address):
    parallel, engine = (QUICK | SLOW)[name]
    model = MODELS[name]
    hubs = [tmp_path / f"hub{version}" for version in range(3)]
    exports = [tmp_path / f"export{version}" for version in range(3)]
    for version, hub in enumerate(hubs):
        hub_models.write(model, hub, seed=version)

    def train(rank):
        trainer, reports = Trainer(hubs[0], parallel, **model.settings), []
        # The layers for multi-token prediction are for a draft model, and this engine has none.
        with reshard.Sender(trainer.chunks, address, options=replace(OPTIONS, skip_unused=True)) as sender:
            for version in 1, 2:
                trainer.load(hubs[version])
                tensors = trainer.export()
                if rank == 0:
                    shutil.copytree(hubs[0], exports[version], ignore=shutil.ignore_patterns("*.safetensors"))
                    save_file(tensors, exports[version] / "model.safetensors")
                reports.append(sender.send(version))
        return reports

    report = update_twice(exports, address, {"level": 3}, trainer=Job(train, parallel.ranks), start=hubs[0], **engine)
    assert list(report.fallbacks) == COMPUTED.get(name, [])
