"""Engines in Ray actors."""

import pytest
import ray

import reshard
from actors import HasAsyncLLM, IsLLM
from engines import run_ranks
from reshard.vllm import Updater
from training import Trainer, on_rank_0


def start_actors(folder):
    ray.init(num_cpus=0, include_dashboard=False, object_store_memory=100 << 20, _node_ip_address="127.0.0.1")
    in_one_process = {"env_vars": {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}}
    return [
        ray.remote(HasAsyncLLM).options(num_cpus=0).remote(folder),
        ray.remote(IsLLM).options(num_cpus=0, runtime_env=in_one_process).remote(folder),
    ]


def test_two_actors_of_which_one_is_then_killed(mixture, tmp_path):
    def train(rank, join):
        def ask(method, *arguments, first=0):
            return on_rank_0(lambda: ray.get([getattr(one, method).remote(*arguments) for one in actors[first:]]))

        actors = start_actors(mixture) if rank == 0 else None
        join()
        trainer = Trainer(mixture)
        with Updater(trainer.model, actors) as updater:
            for _ in range(2):
                trainer.step()
                for sample in ask("sample"):
                    trainer.assert_stale(sample)
                report = updater.update(trainer.version)
                assert (report.level, report.replicas) == (3, (0, 1))
                for sample in ask("sample"):
                    trainer.assert_fresh(sample)
            assert ask("differences_from", trainer.save(tmp_path / "last")) == [[[]], [[]]]

            on_rank_0(lambda: ray.kill(actors[0]))
            with pytest.raises(reshard.PeerError, match=r"HasAsyncLLM.* is gone(.|\n)*1 of the 2 engines now have"):
                updater.update(trainer.step())
            trainer.assert_fresh(*ask("sample", first=1))
        ray.shutdown()

    run_ranks(train)
