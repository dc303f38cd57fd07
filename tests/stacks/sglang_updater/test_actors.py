"""A mixture of experts in Ray actors."""

import os

import pytest
import ray

import cpu_sglang
import jobs
import reshard
import tiny
from reshard.sglang import Updater
from sglang_updater import probe
from sglang_updater.engines import made
from training import PROMPT, Sample, Trainer, on_rank_0


def start_actors(folder):
    from sglang_updater.actors import HasEngine, IsEngine  # Only rank 0 needs SGLang.

    os.environ.update(RAY_enable_worker_prestart="0")
    os.environ.update(cpu_sglang.FORK, RAY_prestart_worker_first_driver="0")
    ray.init(num_cpus=0, include_dashboard=False, object_store_memory=100 << 20, _node_ip_address="127.0.0.1")
    actors = [ray.remote(kind).options(num_cpus=0).remote(folder) for kind in (IsEngine, HasEngine)]
    ray.get([actor.__ray_ready__.remote() for actor in actors])
    return actors


def test_two_actors_through_requests_in_flight_sleep_and_a_death(tmp_path):
    folder = tiny.save(tmp_path / "0", "qwen3_moe", **tiny.EXPERTS)

    def train(rank):
        def ask(index, method, *arguments):
            return on_rank_0(lambda: ray.get(getattr(actors[index], method).remote(*arguments)))

        def sample(index):
            return Sample(PROMPT, *made(ask(index, "answer", PROMPT)))

        def assert_all_fresh():
            saved = trainer.save(tmp_path / str(trainer.version))
            for index, ranks in enumerate((2, 1)):
                trainer.assert_fresh(sample(index))
                assert on_rank_0(lambda: probe.differences(actors[index], ranks, saved)) == []  # noqa: B023
            return saved

        actors = start_actors(folder) if rank == 0 else None
        trainer = Trainer(folder)
        with Updater(trainer.model, actors, check=True) as updater:
            report = updater.update(trainer.step())
            assert (report.level, report.replicas, dict(report.fallbacks)) == (3, (0, 1), {})
            before = Trainer(assert_all_fresh())

            trainer.step()
            for index in 0, 1:
                trainer.assert_stale(sample(index))
            ask(0, "start_request", PROMPT)
            updater.update(trainer.version)
            aborted = ask(0, "finish_request")
            assert aborted["meta_info"]["finish_reason"]["type"] == "abort"
            before.assert_fresh(Sample(PROMPT, *made(aborted)))
            assert_all_fresh()

            for index in 0, 1:
                ask(index, "sleep")
            updater.update(trainer.step(), asleep=True)
            assert_all_fresh()

        with Updater(trainer.model, actors, level=2) as updater:
            updater.update(trainer.step())
            assert_all_fresh()

            on_rank_0(lambda: ray.kill(actors[0]))
            with pytest.raises(reshard.PeerError, match=r"(?s)IsEngine.* is gone.*1 of the 2 engines now have"):
                updater.update(trainer.step())
            trainer.assert_fresh(sample(1))
        ray.shutdown()

    jobs.run(jobs.Job(train, 2), seconds=900)
