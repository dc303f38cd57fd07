"""Each family gives what Megatron-Bridge exports, from the live model and from its checkpoint."""

import json
import re
import shutil
import subprocess
from importlib import metadata

import pytest
from packaging.version import Version
from safetensors.torch import load_file

import hub_models
import reshard
from bridged import Parallel, Trainer
from hub_models import MODELS
from jobs import PROGRAM, Job, assert_same_bits, run

DENSE = [Parallel(tp=2), Parallel(tp=2, pp=2)]
SPARSE = [Parallel(tp=2, etp=2), Parallel(tp=2, pp=2, ep=2), Parallel(ep=2, etp=2)]
# Megatron has no ETP for experts with biases, and Bridge no PP for a dense Gemma 4.
RESTRICTED = {
    "gpt_oss": [Parallel(tp=2, ep=2), Parallel(tp=2, pp=2, ep=2)],
    "gemma4_text": [Parallel(tp=2)],
    "gemma4_small": [Parallel(tp=2)],
}
WITHOUT_PROVIDER = {"qwen3_5_text", "qwen3_5_moe_text"}
# Older releases of Bridge build these as a GPTModel, and 0.8 as a HybridModel. The stack verl-megatron runs only them.
TWO_LAYOUTS = {"qwen3_5": DENSE[1], "qwen3_5_moe": SPARSE[1], "glm_moe_dsa": SPARSE[0]}
QUICK = {
    "qwen3_5-tp2-pp2",
    "qwen3_5_text-tp2",
    "qwen3_next-tp2-etp2",
    "nemotron_h_latent-tp2-etp2",
    "qwen3_vl_moe-tp2-etp2",
    "qwen2_5_vl-tp2",
    "glm4_moe_lite-tp2-etp2",
    "glm_moe_dsa_shared-tp2-etp2",
    "mimo-tp2",
    "gemma3-tp2",
    "gemma4_small-tp2",
    "gemma4_moe-tp2-etp2",
}
# Bridge exports these because its base has them. transformers and the engines have no such weights.
UNUSED = {"gemma4_small": r"language_model\.layers\.[23]\.self_attn\.[kv]_"}


def cases():
    if Version(metadata.version("megatron-bridge")) < Version("0.8"):
        return list(TWO_LAYOUTS.items())
    return [
        pytest.param(name, parallel, marks=[] if f"{name}-{parallel}" in QUICK else pytest.mark.slow)
        for name, model in MODELS.items()
        for parallel in RESTRICTED.get(name, SPARSE if "experts" in str(model.config) else DENSE)
    ]


def for_bridge(name, hub, folder):
    """Bridge lacks DeepSeek-V3.2. It builds the same layers for a GLM-5 that has an indexer in each."""
    if name != "deepseek_v32":
        return hub
    shutil.copytree(hub, folder)
    glm = dict(model_type="glm_moe_dsa", architectures=["GlmMoeDsaForCausalLM"], indexer_rope_interleave=False)
    hub_models.edit_config(folder, **glm)
    return folder


def with_separate_experts(tensors):
    """Qwen3.5's experts are published both stacked and separate. Bridge follows its base; reshard separates."""
    for name, tensor in tensors.items():
        module, _, leaf = name.rpartition(".")
        if not module.endswith(".experts"):
            yield name, tensor
            continue
        parts = {"gate_up_proj": ["gate_proj", "up_proj"], "down_proj": ["down_proj"]}[leaf]
        for number, expert in enumerate(tensor):
            for part, matrix in zip(parts, expert.chunk(len(parts)), strict=True):
                yield f"{module}.{number}.{part}.weight", matrix


def with_one_change(config):
    """Yields the config with each of its numbers doubled, and each of its flags turned, nested ones too."""
    for key, value in config.items():
        if isinstance(value, dict):
            yield from ((f"{key}.{path}", config | {key: inner}) for path, inner in with_one_change(value))
        elif isinstance(value, int):
            yield key, config | {key: not value if isinstance(value, bool) else 2 * value or 1}


def assert_no_config_changes_the_output(saved, converted):
    """A config that is not the model's must be refused, unless it differs only in what no tensor depends on."""
    config, output = saved.with_name("other.json"), saved.with_name("other")
    for key, changed in with_one_change(json.loads((saved / "config.json").read_text())):
        config.write_text(json.dumps(changed))
        command = [PROGRAM, "convert", saved, "--config", config, "--to", "hf", "-o", output]
        if subprocess.run(command, check=False, capture_output=True).returncode != 2:
            assert (output / "model.safetensors").read_bytes() == (converted / "model.safetensors").read_bytes(), key
            shutil.rmtree(output)


@pytest.mark.parametrize(("name", "parallel"), cases(), ids=str)
def test_live_and_from_the_checkpoint(name, parallel, tmp_path, address):
    hub, saved, converted = tmp_path / "hub", tmp_path / "saved", tmp_path / "converted"
    published = hub_models.write(MODELS[name], hub)
    base = for_bridge(name, hub, tmp_path / "base")

    def train(rank):
        # Bridge has two ways to build most models, and the layouts share them out.
        provider = parallel.pp > 1 and name not in WITHOUT_PROVIDER
        trainer = Trainer(base, parallel, provider, **MODELS[name].settings)
        trainer.save(saved)
        with reshard.Sender(trainer.chunks, address, config=hub / "config.json") as sender:
            sender.send(1)
        return trainer.export()

    def receive(rank):
        with reshard.TensorReceiver(address) as receiver:
            return {name: tensor.clone() for group in receiver.receive() for name, tensor in group}

    (exported, *_), (received,) = run(Job(train, parallel.ranks), Job(receive, distributed=False), seconds=300)
    assert_same_bits(exported, published)
    wanted = {key: tensor for key, tensor in exported.items() if not re.search(UNUSED.get(name, "^$"), key)}
    if name == "qwen3_5_moe":
        wanted = dict(with_separate_experts(wanted))
    assert_same_bits(received, wanted)

    shutil.copy(hub / "config.json", saved)
    subprocess.run([PROGRAM, "convert", saved, "--to", "hf", "-o", converted], check=True)
    assert_same_bits(load_file(converted / "model.safetensors"), wanted)
    assert_no_config_changes_the_output(saved, converted)
    subprocess.run([PROGRAM, "inspect", hub], check=True, stdout=subprocess.DEVNULL)
    if name == "qwen3_5_moe":
        subprocess.run([PROGRAM, "convert", saved, "--to", "hf", "--like", hub, "-o", tmp_path / "like"], check=True)
        assert_same_bits(load_file(tmp_path / "like" / "model.safetensors"), exported)
