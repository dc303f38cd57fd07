"""vLLM's `sharded_state` loader takes what `reshard convert` writes, and ends up as its default loader does.

The workers of test_workers.py check that for every family under tensor parallelism.
"""

import vllm_ranks  # noqa: F401

# isort: split
import sys

import pytest

from checkpoints import DATA, MODELS, variant
from jobs import run
from vllm_ranks import configure, converted, workers

sys.path.append(str(DATA.parent / "stacks/megatron_bridge"))
import hub_models


def assert_loads(original, tmp_path, **grid):
    shards, compare = converted(original, tmp_path / "shards", **grid)
    # The config too is the one that was written.
    run(workers(configure(shards, load_format="dummy", **grid), compare))


@pytest.mark.parametrize(
    ("family", "grid"),
    [
        ("qwen2", {"pp": 3}),
        ("mixtral", {"pp": 2, "dp": 2}),
        ("qwen3_moe", {"tp": 2, "dp": 2, "ep": True}),
        ("glm4_moe", {"tp": 2, "dp": 2, "ep": True}),
        ("qwen2_moe", {"tp": 2, "dp": 2, "ep": True}),
    ],
    ids=str,
)
def test_stages_and_data_parallel_ranks(family, grid, tmp_path):
    assert_loads(MODELS / family, tmp_path, **grid)


def test_kimi_k2(tmp_path):
    assert_loads(variant(MODELS / "deepseek_v3", tmp_path / "kimi", model_type="kimi_k2"), tmp_path, pp=2)


@pytest.mark.parametrize(
    ("family", "grid"),
    [
        ("gemma3_text", {"tp": 2}),
        ("gemma3_text", {"pp": 2}),
        ("glm4_moe_lite", {"tp": 2}),
        ("glm4_moe_lite", {"tp": 2, "dp": 2, "ep": True}),
    ],
    ids=str,
)
def test_families_that_have_no_test_model(family, grid, tmp_path):
    hub_models.write(hub_models.MODELS[family]._replace(publish=None), tmp_path / family)  # Without MTP layers.
    assert_loads(tmp_path / family, tmp_path, **grid)
