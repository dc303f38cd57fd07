"""verl's default trainer, by the recipe in the docs: FSDP2 on two ranks, which they share with an engine of TP 2.

The tests follow one job, in order.
"""

import os
import re
import sys
from unittest import mock

import pytest

import faults
import inside
import main_ppo
from breakpoints import JobError


@pytest.fixture(scope="module")
def job(engine, tmp_path_factory):
    model = main_ppo.save_model(tmp_path_factory.mktemp("colocated"), "colocated")
    arguments = (
        main_ppo.recipe(*engine.RECIPE),
        engine.ARGUMENTS,
        main_ppo.FSDP2,
        "@rollout.tensor_model_parallel_size=2",
    )
    with main_ppo.start(model, *arguments, environment=engine.ENVIRONMENT) as started:
        started.steps = [(step, started.run(inside.look)) for step in started.updates()]
        yield started


def test_the_engine_follows_each_step_of_training(job):
    assert [step for step, _ in job.steps] == [0, 1, 2]
    for step, [(served, gap, differences)] in job.steps:
        assert (served, differences) == (step, []) and gap < inside.FRESH
    assert min(map(float, re.findall(r"actor/grad_norm:(?:np.float64\()?([\d.]+)", job.output()))) > 0


def test_the_log_has_a_line_for_the_connection_and_one_for_each_update(job):
    output = job.await_output("Updated to version 2")
    assert re.findall(r"Connected .*", output) == [
        "Connected 2 trainer ranks to replica 0 (2 ranks) at level 3, by shared memory"
    ]
    assert re.findall(r"Updated to version (\d) at level 3", output) == ["0", "1", "2"]
    assert re.search(r"actor/reshard/level:(np.float64\()?3", output)


def test_an_update_that_is_left_out_is_noticed_and_a_good_one_causes_no_warning(job):
    job.run(inside.change_weights)
    job.run(inside.assert_stale)
    before = len(job.output())
    metrics = job.run(inside.update)
    output = job.await_output(f"Updated to version {metrics['reshard/version']}")
    assert "warning" not in output[before:].lower()
    assert (metrics["reshard/level"], metrics["reshard/fallback_tensors"], metrics["reshard/connect_seconds"]) == (
        3,
        0,
        0,
    )
    job.run(inside.assert_fresh)


@main_ppo.needs_vllm
def test_the_round_trips_of_an_update(job, engine):
    assert job.run(inside.calls_in_an_update) == [(engine.CALLS, 5), ([], 5)]


def test_the_engine_does_not_import_the_training_stack(job):
    assert job.run(inside.on_engine_ranks, 0, lambda model: "verl.workers.engine" in sys.modules) == [False, False]


def test_a_failure_part_way_is_repaired_by_the_next_update(job):
    job.run(inside.on_engine_ranks, 0, faults.fail_the_next_commit)
    with pytest.raises(
        JobError,
        match=r"(?s)a fault.*replica 0 is left paused, and its weights are incomplete until an update succeeds",
    ):
        job.run(inside.step_and_update)
    job.run(inside.step_and_update, awake=[])


def test_a_killed_replica_is_repaired_by_the_next_update(job):
    job.run(inside.kill_server, 0)
    with pytest.raises(JobError, match=r"(?s)PeerError: .*replica 0 could not be paused"):
        job.run(inside.step_and_update, awake=[])
    job.run(inside.restart_server, 0)
    assert job.run(inside.step_and_update)["reshard/level"] == 3


@main_ppo.needs_vllm
@pytest.mark.parametrize("level", [3, pytest.param(1, marks=[pytest.mark.slow, main_ppo.needs_dense("colocated")])])
def test_an_engine_that_never_sleeps_is_paused_only_by_a_failure(job, engine, level):
    job.run(inside.keep_the_cache, True)
    job.run(inside.configure_reshard, level=level)
    job.run(inside.step_and_update)
    job.run(inside.on_servers, 0, engine.fail_the_next_flush)
    with pytest.raises(JobError, match=r"(?s)flush.*replica 0 is left paused"):
        job.run(inside.step_and_update)
    assert job.run(inside.paused) == [True]
    job.run(inside.step_and_update)
    job.run(inside.keep_the_cache, False)


@pytest.mark.slow
@main_ppo.needs_vllm
def test_a_frozen_trainer_rank_is_given_up_and_takes_part_again(job):
    job.run(inside.connect_with, timeout=faults.TIMEOUT)
    with (
        faults.thawing(job.run(inside.on_trainer_ranks, faults.freeze_in_the_next_send, 1)),
        pytest.raises(JobError, match=r"PeerError: trainer rank 1 is gone.*replica 0 is left paused"),
    ):
        job.run(inside.step_and_update)
    job.run(inside.update, awake=[])  # At once, so that rank 1 is still in the last.
    job.run(inside.assert_fresh)


@pytest.mark.slow
@main_ppo.needs_vllm
@pytest.mark.parametrize("moment", ["before", "in the middle"])
def test_a_frozen_replica_is_given_up_and_repaired(job, moment):
    job.run(inside.connect_with, timeout=faults.TIMEOUT)
    if moment == "before":
        processes = faults.freeze(job.run(inside.on_engine_ranks, 0, lambda model: os.getpid()))
    else:
        processes = job.run(inside.on_engine_ranks, 0, faults.freeze_in_the_next_commit)
    with faults.thawing(processes), pytest.raises(JobError, match=rf"PeerError: .* within {faults.TIMEOUT} s"):
        job.run(inside.step_and_update, awake=[] if moment == "before" else None)
    job.run(inside.step_and_update, awake=[])


def test_an_audit_finds_what_has_changed_since_the_commit(job):
    job.run(inside.configure_reshard, audit=True, check=True)
    job.run(inside.step_and_update)
    job.run(inside.on_engine_ranks, 0, faults.spoil_after_the_next_commit)
    with pytest.raises(JobError, match=r"(?s)SystemError: .*model\.norm\.weight.*are incomplete"):
        job.run(inside.step_and_update)
    job.run(inside.step_and_update)


@pytest.mark.parametrize("level", [2, pytest.param(1, marks=main_ppo.needs_dense("colocated"))])
def test_lower_levels(job, level):
    job.run(inside.configure_reshard, level=level)
    assert job.run(inside.step_and_update)["reshard/level"] == level


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (dict(levle=3), "has no key 'levle'"),
        (dict(level=4), "level is 4, but must be 1, 2 or 3"),
        (dict(staged=True), "staged needs the backend reshard"),
        (dict(audit=True, digest=False), "audit compares digests"),
    ],
)
def test_bad_settings_are_refused(job, settings, message):
    with pytest.raises(JobError, match=f"InputError: .*{message}"):
        job.run(inside.configure_reshard, **settings)


@main_ppo.needs_dense("colocated")
def test_where_verl_must_gather_it_is_left_to_verl(job):
    def hide_the_shards(worker):
        worker.actor._actor.why_exported = "this test says so"

    for settings, level in ({}, 0), (dict(digest=True), 2):
        job.run(inside.configure_reshard, **settings)
        job.run(inside.on_trainer_ranks, hide_the_shards)
        assert job.run(inside.step_and_update)["reshard/level"] == level
    job.await_output("Updating by verl's own path: verl must gather the weights anyway, as this test says so")


@main_ppo.needs_dense("colocated")
def test_lora_is_merged_from_the_shards_of_fsdp1(job):
    changes = {"actor.strategy": "fsdp", "model.lora_rank": 4, "model.lora.merge": True}
    job.run(inside.reconfigure, changes | {"rollout.checkpoint_engine.engine_kwargs.reshard": {}})
    job.run(inside.change_weights)
    assert job.run(inside.update)["reshard/level"] == 3
    [(_, gap, _)] = job.run(inside.look)  # Sums in another order round otherwise, so the tensors may differ.
    assert gap < inside.FRESH
    job.run(inside.change_weights)
    job.run(inside.assert_stale)


def test_a_gpu_that_reshard_cannot_use_is_a_reason_to_leave_it_to_verl(job):
    def reasons(worker):
        from reshard.verl import _actor

        for device in "npu", "cuda":
            with mock.patch.multiple(_actor, get_device_name=lambda device=device: device, get_device_id=lambda: 0):
                yield _actor._why_exported(worker.actor.engine)

    [(npu, cuda), _] = job.run(inside.on_trainer_ranks, lambda worker: list(reasons(worker)))
    assert "no kernels for the device npu" in npu and re.search("(?i)cuda|driver", cuda)
