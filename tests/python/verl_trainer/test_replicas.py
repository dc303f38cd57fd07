"""Rollouts that pass an update on to one another."""

import pytest

from verl_jobs import FSDP2, PLUG_IN, SGLANG, STANDALONE, STOCK_VLLM, VLLM, job, make_model, setting

# isort: split
from reshard._convoy import Convoy


@pytest.mark.parametrize("overrides", [SGLANG, [*VLLM, *STANDALONE]], ids=["colocated-sglang", "standalone-vllm"])
def test_two_rollouts_share_a_connection(tmp_path, overrides):
    def update(convoy, version, *rest, original=Convoy.update):
        report = original(convoy, version, *rest)
        (tmp_path / f"{convoy.replicas} got {version}").touch()
        return report

    Convoy.update = update  # The job's processes are forked from this one.
    model = make_model(tmp_path / "model", "qwen2")
    with job(model, *PLUG_IN, *FSDP2, *overrides, setting("fan_out", True), tp=1, replicas=2) as run:
        for step in (1, 2):
            run.update()
            run.assert_engines_hold_the_weights()
            assert (tmp_path / f"(0, 1) got {step}").exists()


def test_verls_own_adapter_stays_out_as_it_must_get_each_tensor_once(tmp_path):
    Convoy.connect = lambda *_: (tmp_path / "shared").touch()
    overrides = [*STOCK_VLLM, *STANDALONE, setting("fan_out", True)]
    with job(make_model(tmp_path / "model", "qwen2"), *PLUG_IN, *FSDP2, *overrides, ranks=1, tp=1, replicas=2) as run:
        run.update()
        run.assert_engines_hold_the_weights()
    assert not (tmp_path / "shared").exists()
