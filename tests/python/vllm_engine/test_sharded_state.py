"""vLLM's `sharded_state` loader takes what `reshard convert` writes, and ends up as its default loader does."""

import vllm_ranks  # noqa: F401

# isort: split
import subprocess

import pytest

from checkpoints import FAMILIES, MODELS, variant
from jobs import PROGRAM, assert_same_bits, run
from vllm_ranks import configure, fresh_load, tensors_of, workers


def assert_loads(original, tmp_path, tp=1, pp=1, dp=1, ep=False):
    shards = tmp_path / "shards"
    spec = f"vllm:tp={tp},pp={pp},dp={dp},ep={tp * dp if ep else 1}"
    subprocess.run([PROGRAM, "convert", original, "--to", spec, "-o", shards], check=True)

    def compare(worker):
        subfolder = f"dp-{worker.parallel_config.data_parallel_index}/" * (dp > 1) + "pp-{pp_rank}/" * (pp > 1)
        pattern = subfolder and subfolder + "model-rank-{rank}-part-{part}.safetensors"
        ours = fresh_load(worker, shards, "sharded_state", pattern)
        assert_same_bits(tensors_of(ours), tensors_of(fresh_load(worker, original)))

    # The config too is the one that was written.
    run(workers(configure(shards, tp, pp, dp, ep, load_format="dummy"), compare))


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family(family, tmp_path):
    assert_loads(MODELS / family, tmp_path, tp=2)


@pytest.mark.parametrize(
    ("family", "grid"),
    [
        ("qwen2", {"pp": 3}),
        ("mixtral", {"pp": 2, "dp": 2}),
        ("qwen3_moe", {"tp": 2, "dp": 2, "ep": True}),
        ("deepseek_v3", {"tp": 2, "dp": 2, "ep": True}),
        ("glm4_moe", {"tp": 2, "dp": 2, "ep": True}),
        ("qwen2_moe", {"tp": 2, "dp": 2, "ep": True}),
    ],
    ids=str,
)
def test_stages_and_data_parallel_ranks(family, grid, tmp_path):
    assert_loads(MODELS / family, tmp_path, **grid)


def test_kimi_k2(tmp_path):
    assert_loads(variant(MODELS / "deepseek_v3", tmp_path / "kimi", model_type="kimi_k2"), tmp_path, pp=2)
