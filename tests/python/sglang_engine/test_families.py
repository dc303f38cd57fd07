"""Every family and kind of parallelism, at every level, against what SGLang's own loader makes of the checkpoint."""

import subprocess
from types import SimpleNamespace

import pytest
from safetensors.torch import load_file
from sglang.srt.models.glm4_moe import Glm4MoeForCausalLM

import launching
from checkpoints import Trainer, assert_ranks_equal, assert_serves, read, versions
from jobs import PROGRAM, Job, assert_same_bits, run
from launching import ADMIN_KEY, API_KEY
from reshard.sglang import LOADER, Server, Updater, update_weights

TP2 = dict(tp_size=2)
# The model, changes to its config, SGLang's arguments, and the spec that means the same.
CASES = [
    ("llama", dict(tie_word_embeddings=True), TP2, "tp=2"),
    ("mistral", {}, dict(tp_size=4), "tp=4"),
    ("qwen2", {}, TP2, "tp=2"),
    ("qwen2", {}, dict(pp_size=3), "pp=3"),
    ("qwen3", {}, TP2, "tp=2"),
    ("mixtral", {}, TP2, "tp=2"),
    ("qwen2_moe", {}, TP2, "tp=2"),
    ("qwen3_moe", {}, dict(tp_size=4, ep_size=2, attn_dp_size=2), "tp=4,ep=2,dp=2"),
    ("glm4_moe", {}, TP2, "tp=2"),
    ("deepseek_v3", {}, dict(tp_size=2, pp_size=2, enforce_shared_experts_fusion=True), "tp=2,pp=2,fuse=1"),
    ("deepseek_v3_lite", {}, TP2, "tp=2"),
    ("deepseek_v3", dict(model_type="kimi_k2", n_group=1), dict(tp_size=2, ep_size=2), "tp=2,ep=2"),
]


def fuse_as_on_a_gpu():
    Glm4MoeForCausalLM.shared_experts_fusion_disable_reason = lambda *_: (
        "EP" if launching.get_parallel().moe_ep_size > 1 else None
    )


@pytest.fixture(scope="module", params=CASES, ids=lambda case: f"{case[1].get('model_type', case[0])}:{case[3]}")
def case(request, tmp_path_factory):
    name, changes, arguments, spec = request.param
    folders = versions(name, tmp_path_factory.mktemp(name), **changes)
    with launching.server(folders[0], custom_weight_loader=[LOADER], before=fuse_as_on_a_gpu, **arguments) as running:
        server = Server(running.url, api_key=API_KEY, admin_api_key=ADMIN_KEY)
        yield SimpleNamespace(folders=folders, running=running, server=server, spec=spec)


def test_each_level_gives_what_a_fresh_load_gives(case):
    third = (case.folders[0] / "model.safetensors").stat().st_size / 3 / 2**20

    def train(rank):
        # Each update changes every tensor. test_updates.py has a second one at level 2.
        for level, staged, steps in (3, False, (1, 2)), (2, False, (1,)), (3, True, (2,)):
            settings = dict(level=level, staged=staged, bucket_megabytes=third)
            with Updater(Trainer(case.folders), case.server, **settings) as updater:
                for version in steps:
                    report = updater.update(version)
                    assert (report.version, report.level, dict(report.fallbacks)) == (version, level, {})
                    assert not staged or updater.audit().version == version
                    assert_serves(case.running, case.folders[version])
        update_weights(read(case.folders[1]).items(), case.server, 3, bucket_megabytes=third)
        assert_serves(case.running, case.folders[1])

    addresses = case.running.addresses()
    run(Job(train, 2))
    assert case.running.version() == "3"
    assert case.running.addresses() == addresses


def test_sharded_state_loads_what_convert_writes(case, tmp_path):
    subprocess.run(
        [PROGRAM, "convert", case.folders[1], "--to", f"sglang:{case.spec}", "-o", tmp_path / "out"], check=True
    )
    wanted = case.running.fresh_load(case.folders[1])
    assert_ranks_equal(case.running.fresh_load(tmp_path / "out", "sharded_state"), wanted)
    for rank, tensors in enumerate(wanted):  # That loader would cast a wrong type, and take a tensor that is too small.
        stored = load_file(tmp_path / "out" / f"model-rank-{rank}-part-0.safetensors")
        assert_same_bits(stored, {name: tensors[name] for name in stored})
