"""vLLM's FP8 model classes end up as if they had loaded a checkpoint that was quantised whole, in PyTorch."""

import vllm_ranks  # noqa: F401

# isort: split
import pytest

from checkpoints import Files
from jobs import Job, assert_same_bits, run
from quantised import FAMILIES, convert, versions
from test_workers import assert_has_fp8
from vllm_ranks import configure, fresh_load, send, tensors_of, update_twice, workers


def in_use(model):
    """Without the cache's scales as they were read, where 1 means what -1 does. Those in use begin with `_`."""
    read = (".q_scale", ".k_scale", ".v_scale", ".prob_scale")
    return {name: tensor for name, tensor in tensors_of(model).items() if not name.endswith(read)}


@pytest.mark.parametrize("family", FAMILIES)
def test_what_convert_writes_is_loaded(family, tmp_path):
    (master, *_), (wanted, *_) = versions(family, tmp_path)
    whole = convert(master, tmp_path / "whole", "--dtype", "fp8-block")
    shards = convert(master, tmp_path / "shards", "--dtype", "fp8-block", to="vllm:tp=2")

    def compare(worker):
        assert_has_fp8(worker)
        expected = in_use(fresh_load(worker, wanted))
        assert_same_bits(in_use(fresh_load(worker, whole)), expected)
        assert_same_bits(in_use(fresh_load(worker, shards, "sharded_state")), expected)

    run(workers(configure(shards, tp=2, load_format="dummy"), compare))


@pytest.mark.parametrize(
    ("family", "power_of_two", "settings", "arguments"),
    [
        ("qwen3", False, {"level": 2}, {}),
        ("qwen3_moe", False, {"check": True}, {"ep": True}),
        ("deepseek_v3", True, {}, {}),
    ],
    ids=["level 2", "experts apart, checked", "powers of two"],
)
def test_a_trainer_in_fp32(family, power_of_two, settings, arguments, tmp_path, address):
    masters, wanted = versions(family, tmp_path, power_of_two)
    trainer = Job(lambda rank: send(Files(masters), address), distributed=False)
    report = update_twice(wanted, address, settings, prepare=assert_has_fp8, trainer=trainer, tp=2, **arguments)
    assert report.fallbacks == {}
