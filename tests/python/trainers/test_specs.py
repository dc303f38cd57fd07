"""What a family says of a model, against transformers 5's own modules."""

import copy
import json
import re
import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor

import reshard
from jobs import PROGRAM, Job, run
from models import FOLDER
from reshard._core import Layout
from version_1 import ROOT, filled

sys.path.append(str(ROOT / "tests/stacks/megatron_bridge"))
import hub_models

RANKS = 3
MIXTURES = ["mixtral", "qwen2_moe", "qwen3_moe", "deepseek_v3", "glm4_moe"]
# transformers lacks MiMo, and transposes Qwen3-VL's experts.
NEWER = {name: model for name, model in hub_models.MODELS.items() if name not in ("mimo", "qwen3_vl_moe")}
NEWER["phi3"] = hub_models.Model("Phi3ForCausalLM", hub_models.DECODER | {"pad_token_id": 0})


@pytest.fixture(autouse=True)
def with_the_example(monkeypatch):
    monkeypatch.setenv("RESHARD_FAMILIES", str(ROOT / "examples/own_family/phi3.json"))


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    for name, model in NEWER.items():
        hub_models.write(model._replace(stacked=False), root / name)
    return {name: FOLDER / name for name in MIXTURES} | {name: root / name for name in NEWER}


def class_of(folder):
    return getattr(transformers, json.loads((folder / "config.json").read_text())["architectures"][0])


def by_spec(spec, folder, rank):
    hub = load_file(folder / "model.safetensors")
    buffers = Layout.from_spec(f"{spec},experts=stacked", folder, None).buffers(rank)
    return {buffer.name: filled(buffer, hub) for buffer in buffers}


def under_fsdp(model, version):
    model = copy.deepcopy(model)
    saved = model.state_dict().keys()
    held = {name: buffer for name, buffer in model.named_buffers() if name in saved}
    layers = [
        layer for name, stack in model.named_modules() if name.endswith((".layers", ".blocks")) for layer in stack
    ]
    if version == 1:
        policy = torch.distributed.fsdp.wrap.CustomPolicy(lambda module: module in layers)
        model = FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=torch.device("cpu"))
    else:
        for module in *layers, model:
            fully_shard(module)
    for name, parameter in model.named_parameters():
        held[name.replace("_fsdp_wrapped_module.", "")] = (
            parameter.to_local() if isinstance(parameter, DTensor) else parameter
        )
    return held


def contents(tensors):
    """Only the ends of names count: specs have the hub's, and transformers moves some modules."""
    return {(*name.split(".")[-2:], t.shape, t.detach().float().numpy().tobytes()) for name, t in tensors.items()}


def test_stacked_experts_are_as_real_fsdp_holds_them(folders):
    models = {name: class_of(folder).from_pretrained(folder, dtype=torch.float32) for name, folder in folders.items()}

    def differences(rank):
        found = {}
        for name, model in models.items():
            # FSDP1 alone shows the order, and with it all that differs between the other families.
            for version in (1, 2) if name in (*MIXTURES, "nemotron_h") else (1,):
                ours = by_spec(f"fsdp{version}:shard={RANKS}", folders[name], rank)
                if differing := contents(ours) ^ contents(under_fsdp(model, version)):
                    found[name, version] = sorted(entry[:-1] for entry in differing)
        return found

    assert run(Job(differences, RANKS)) == [[{}] * RANKS]


def test_experts_that_transformers_transposes_are_refused(tmp_path):
    transformers.Qwen3VLMoeConfig().save_pretrained(tmp_path)
    assert Layout.from_spec("fsdp1", tmp_path, None).buffers(0)
    with pytest.raises(reshard.InputError, match="transformers 5 transposes"):
        Layout.from_spec("fsdp1:experts=stacked", tmp_path, None)


def test_tp_cuts_gate_and_up_each_by_itself():
    def part(tensor, axis, parts, index):
        """As DTensor cuts, which leaves the last parts short or empty."""
        chunks = tensor.chunk(parts, axis)
        return chunks[index] if index < len(chunks) else tensor.narrow(axis, 0, 0)

    model = transformers.AutoModelForCausalLM.from_pretrained(FOLDER / "mixtral", dtype=torch.float64)
    name, experts = next((name, module) for name, module in model.named_modules() if name.endswith(".experts"))
    for rank in range(15):
        shard, tp = divmod(rank, 3)
        ours = by_spec("fsdp2:shard=5,tp=3", FOLDER / "mixtral", rank)
        gate_up = torch.cat([part(half, 1, 3, tp) for half in experts.gate_up_proj.chunk(2, 1)], 1)
        assert torch.equal(ours[f"{name}.gate_up_proj"], part(gate_up, 0, 5, shard))
        assert torch.equal(ours[f"{name}.down_proj"], part(part(experts.down_proj, 2, 3, tp), 0, 5, shard))


@pytest.mark.parametrize(("engine", "loaded"), [("vllm", {"gemma3_text", "glm4_moe_lite"}), ("sglang", set())])
def test_a_family_has_no_spec_for_an_engine_that_has_not_loaded_it(engine, loaded, folders):
    for name in NEWER.keys() - loaded:
        with pytest.raises(reshard.InputError, match=r"does not know how .* convert to hf"):
            Layout.from_spec(engine, folders[name], None)


def shapes_for(kind, config):
    """None if transformers refuses the config."""
    try:
        with torch.device("meta"):
            model = kind(kind.config_class.from_dict(copy.deepcopy(config)))
    except Exception:
        return None
    return {name: tensor.shape for name, tensor in model.state_dict().items()}


def other_values(section):
    for key, value in section.items():
        if type(value) is int:
            yield from ((key, other) for other in (2 * value, value // 2))
        elif isinstance(value, list) and key.endswith("_indexes"):
            yield key, value[1:]


def test_a_nested_config_is_refused_if_transformers_would_build_other_tensors(folders, tmp_path):
    folder = folders["qwen3_5"]
    kind = class_of(folder)
    config = json.loads((folder / "config.json").read_text())
    stored = shapes_for(kind, config)
    refused = 0
    for section in "text_config", "vision_config":
        for key, value in other_values(config[section]):
            changed = config | {section: config[section] | {key: value}}
            if shapes_for(kind, changed) in (stored, None):
                continue
            (tmp_path / "config.json").write_text(json.dumps(changed))
            command = [PROGRAM, "inspect", folder, "--config", tmp_path / "config.json"]
            done = subprocess.run(command, capture_output=True, text=True, check=False)
            assert done.returncode == 2, (section, key, value)
            assert re.search(rf"(model|visual|tower)\.\w+\.|{key}|query heads", done.stderr), done.stderr
            refused += 1
    assert refused > 20
