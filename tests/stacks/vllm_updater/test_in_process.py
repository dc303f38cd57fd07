"""A vllm.LLM whose worker is in the trainer's own process."""

import contextlib
import os
from unittest import mock

import pytest
import vllm

import reshard
from engines import SETTINGS, assert_goes_on_with_new_weights, generate, run_ranks, sample_of, sampling
from reshard._engines import EngineWorker
from reshard.vllm import Updater
from training import PROMPT, Trainer


def assert_fresh(trainer, llm, folder):
    trainer.assert_fresh(generate(llm))
    assert llm.collective_rpc("differences_from", args=(trainer.save(folder / str(trainer.version)),)) == [[]]


@pytest.mark.parametrize("tensor_parallel_size", [1, 2])
def test_external_launcher(tensor_parallel_size, mixture, tmp_path):
    def train(rank, join):
        def on_rank_1(patch):
            return patch if rank == 1 else contextlib.nullcontext()

        join()
        parallel = dict(tensor_parallel_size=tensor_parallel_size, distributed_executor_backend="external_launcher")
        llm = vllm.LLM(mixture, seed=0, **parallel, **SETTINGS)
        trainer = Trainer(mixture)
        with pytest.raises(reshard.InputError, match="trainer rank 1 did not pass it"):
            Updater(trainer.model, llm if rank == 0 else None)

        with Updater(trainer.model, llm, check=True) as updater:
            trainer.step()
            trainer.assert_stale(generate(llm))
            report = updater.update(trainer.version)
            assert (report.level, report.checked, report.joined) == (3, True, {0: 2})
            assert "direct copies" in report.transports
            assert_fresh(trainer, llm, tmp_path)

            llm.sleep(level=2)
            updater.update(trainer.step())
            assert_fresh(trainer, llm, tmp_path)
            assert updater.audit().version == trainer.version

            # One rank fails before anything is written, so all serve on.
            trainer.step()
            failing = mock.patch.object(EngineWorker, "receive", side_effect=RuntimeError("no room"))
            with on_rank_1(failing), pytest.raises(reshard.SystemError, match=r"no room$"):
                updater.update(trainer.version)
            assert not llm.llm_engine.is_sleeping()
            trainer.assert_stale(generate(llm))

            # One fails when the other has finished, so none serves.
            failing = mock.patch.object(llm, "reset_prefix_cache", return_value=False)
            with on_rank_1(failing), pytest.raises(reshard.SystemError, match=r"could not flush.* is left paused"):
                updater.update(trainer.version)
            with pytest.raises(reshard.InputError, match="must stay paused"):
                Updater(trainer.model, llm).wake_up()
            assert llm.llm_engine.is_sleeping()
            updater.update(trainer.version)
            assert_fresh(trainer, llm, tmp_path)

    run_ranks(train)


def test_one_process_with_a_request_in_flight(mixture, tmp_path):
    def train(rank, join):
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        join()
        llm, trainer = vllm.LLM(mixture, **SETTINGS), Trainer(mixture)
        with pytest.raises(reshard.InputError, match='use "keep"'):
            Updater(trainer.model, llm, requests="wait")

        trainer.step()
        llm.enqueue({"prompt_token_ids": PROMPT}, sampling(16), use_tqdm=False)
        for _ in range(6):
            llm.llm_engine.step()
        with Updater(trainer.model, llm, requests="keep") as updater:
            report = updater.update(trainer.version, resume=False)
            assert (report.transports, report.bytes_sent) == (("direct copies",), 0)
            assert getattr(llm.llm_engine.engine_core.engine_core, "_kv_cache_reclaimable", "before 0.34")
            updater.wake_up()
        assert_goes_on_with_new_weights(trainer, sample_of(llm.wait_for_completion(use_tqdm=False)[0]))
        assert_fresh(trainer, llm, tmp_path)

    run_ranks(train, ranks=1)
