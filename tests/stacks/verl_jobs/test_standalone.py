"""verl's trainer `separate_async`: FSDP2 on two ranks, and two replicas that generate while it trains.

The tests follow one job, in order.
"""

import gc
import os
import re

import pytest
import ray

import faults
import inside
import main_ppo
from breakpoints import JobError
from reshard._engines import EngineWorker

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def job(engine, tmp_path_factory):
    model = main_ppo.save_model(tmp_path_factory.mktemp("standalone"), "standalone")
    recipe = main_ppo.recipe(*engine.RECIPE), main_ppo.recipe("docs/verl.md", "backend=", "custom_backend_module")
    arguments = engine.ARGUMENTS, main_ppo.FSDP2, main_ppo.STANDALONE, "@rollout.tensor_model_parallel_size=1"
    environment = engine.ENVIRONMENT | dict(VERL_LOGGING_LEVEL="WARN")  # As docs/verl.md says.
    with main_ppo.start(model, *recipe, *arguments, environment=environment) as started:
        started.steps = [(step, started.run(inside.look)) for step in started.updates()]
        yield started


def test_both_replicas_follow_each_step_of_training(job):
    assert [(step, len(replicas)) for step, replicas in job.steps] == [(0, 2), (1, 2), (2, 2)]
    for step, replicas in job.steps:
        for served, gap, differences in replicas:
            assert (served, differences) == (step, []) and gap < inside.FRESH
    output = job.await_output("Updated to version 2")
    assert len(re.findall(r"Connected 2 trainer ranks to replicas 0, 1 .* at level 3", output)) == 1
    assert re.findall(r"Updated to version (\d) at level 3", output) == ["0", "1", "2"]
    assert re.search(r" reshard/level:3", output)


def test_an_update_that_is_left_out_is_noticed(job):
    job.run(inside.change_weights)
    job.run(inside.assert_stale)
    assert job.run(inside.update)["reshard/connect_seconds"] == 0
    job.run(inside.assert_fresh)


def test_a_failure_part_way_stops_only_its_replica_and_is_repaired(job):
    job.run(inside.on_engine_ranks, 1, faults.fail_the_next_commit)
    with pytest.raises(JobError, match=r"replica 1: .*a fault.*are incomplete.*1 of the 2 engines now have"):
        job.run(inside.step_and_update)
    job.run(inside.assert_fresh, [0])
    job.run(inside.step_and_update)


def test_a_killed_replica_does_not_stop_the_other_and_is_repaired(job):
    job.run(inside.kill_server, 0)
    with pytest.raises(JobError, match=r"(?s)replica 0: .*1 of the 2 engines now have"):
        job.run(inside.step_and_update)
    job.run(inside.assert_fresh, [1])
    job.run(inside.restart_server, 0)
    assert job.run(inside.step_and_update)["reshard/level"] == 3


def test_replicas_come_and_go(job):
    def without_the_first(trainer):
        manager = inside.manager_of(trainer)
        first = manager.replicas[:1]
        manager.remove_replicas(first)
        metrics = inside.step_and_update(trainer)
        manager.add_replicas(first)
        inside.assert_stale(trainer, [1])
        return metrics

    assert job.run(without_the_first)["reshard/replicas"] == 1
    assert job.run(inside.step_and_update)["reshard/replicas"] == 2


@main_ppo.needs_vllm
def test_a_replica_that_is_removed_frees_its_connection(job):
    def has_a_receiver(model):
        return any(type(one) is EngineWorker and one._connection for one in gc.get_objects())

    def move_the_first_to_the_end(trainer):
        manager = inside.manager_of(trainer)
        first = manager.replicas[:1]
        manager.remove_replicas(first)
        inside.update(trainer)
        manager.add_replicas(first)

    job.run(move_the_first_to_the_end)
    assert [job.run(inside.on_engine_ranks, index, has_a_receiver) for index in (0, 1)] == [[True], [False]]


@main_ppo.needs_vllm
def test_a_frozen_replica_does_not_stop_the_other_and_is_repaired(job):
    job.run(inside.connect_with, timeout=faults.TIMEOUT)
    with (
        faults.thawing(faults.freeze(job.run(inside.on_servers, 0, lambda server: os.getpid()))),
        pytest.raises(JobError, match=r"replica 0: .* did not answer .*1 of the 2 engines now have"),
    ):
        job.run(inside.step_and_update)
    job.run(inside.assert_fresh, [1])
    job.run(inside.step_and_update)


@main_ppo.needs_vllm
def test_a_replica_that_freezes_in_the_middle_does_not_stop_the_other(job):
    job.run(inside.connect_with, timeout=faults.TIMEOUT)
    with (
        faults.thawing(job.run(inside.on_engine_ranks, 0, faults.freeze_in_the_next_commit)),
        pytest.raises(JobError, match=r"replica 0: .*are incomplete.*1 of the 2 engines now have"),
    ):
        job.run(inside.step_and_update)
    assert job.run(inside.paused) == [True, False]
    job.run(inside.assert_fresh, [1])
    job.run(inside.step_and_update)


@main_ppo.needs_vllm
@pytest.mark.parametrize("rank", [0, 1])
def test_a_frozen_trainer_rank_is_given_up_and_takes_part_again(job, rank):
    job.run(inside.connect_with, timeout=faults.TIMEOUT)
    with (
        faults.thawing(job.run(inside.on_trainer_ranks, faults.freeze_in_the_next_send, rank)),
        pytest.raises(JobError, match=f"PeerError: trainer rank {rank} is (gone|silent)"),
    ):
        job.run(inside.step_and_update)
    job.run(inside.step_and_update)


@pytest.mark.parametrize(
    "settings",
    [
        dict(staged=True, delta=True, audit=True),
        dict(fan_out=True, check=True),
        dict(level=2),
        pytest.param(dict(level=1), marks=main_ppo.needs_dense("standalone")),
    ],
)
def test_settings(job, settings):
    job.run(inside.configure_reshard, **settings)
    for _ in range(2):
        assert job.run(inside.step_and_update)["reshard/level"] >= settings.get("level", 3)


@main_ppo.needs_vllm
def test_replicas_that_keep_their_cache_get_only_the_changes(job):
    job.run(inside.keep_the_cache, True)
    job.run(inside.configure_reshard, staged=True, delta=True, audit=True)
    whole = job.run(inside.step_and_update)["reshard/bytes_sent"]
    assert job.run(inside.update)["reshard/bytes_sent"] < whole / 10
    job.run(inside.assert_fresh)


def test_fsdp1(job):
    job.run(inside.reconfigure, {"actor.strategy": "fsdp"})
    job.run(inside.configure_reshard)
    assert job.run(inside.step_and_update)["reshard/level"] == 3


def test_a_trainer_rank_that_dies_fails_the_update(job):
    job.run(lambda trainer: ray.kill(trainer.actor_rollout_wg.workers[1]))
    with pytest.raises(JobError, match="ActorDiedError"):
        job.run(inside.update)
