"""A vllm.LLM and an AsyncLLM, each with its engine in other processes."""

import asyncio
import os
import signal

import psutil
import pytest
import vllm

import reshard
import tiny
from engines import (
    SETTINGS,
    assert_goes_on_with_new_weights,
    generate,
    generate_async,
    run_ranks,
    sample_of,
    stream,
)
from reshard.vllm import Updater
from training import Trainer, on_rank_0


def test_an_llm_also_after_sleep_and_after_it_was_frozen(mixture, tmp_path):
    def train(rank, join):
        llm = vllm.LLM(mixture, tensor_parallel_size=2, **SETTINGS) if rank == 0 else None
        join()
        trainer = Trainer(mixture)

        def assert_fresh():
            trainer.assert_fresh(on_rank_0(lambda: generate(llm)))
            folder = trainer.save(tmp_path / str(trainer.version))
            assert on_rank_0(lambda: llm.collective_rpc("differences_from", args=(folder,))) == [[], []]

        with Updater(trainer.model, llm, check=True) as updater:
            version = trainer.step()
            trainer.assert_stale(on_rank_0(lambda: generate(llm)))
            stale = trainer.save(tmp_path / "control")
            assert all(on_rank_0(lambda: llm.collective_rpc("differences_from", args=(stale,))))
            report = updater.update(version)
            assert (report.level, report.checked, report.fallbacks) == (3, True, {})
            assert_fresh()

            on_rank_0(lambda: llm.sleep(level=2))
            assert not updater.update(trainer.step(), resume=False).checked
            assert on_rank_0(lambda: llm.llm_engine.is_sleeping())
            updater.wake_up()
            assert_fresh()

        engine = psutil.Process().children(recursive=True)
        impatient = Updater(trainer.model, llm, options=reshard.Options(timeout=5))
        for process in engine:
            os.kill(process.pid, signal.SIGSTOP)
        try:
            with pytest.raises(reshard.PeerError, match=r"the vllm\.LLM did not answer .* within 5 s"):
                impatient.update(trainer.step())
        finally:
            for process in engine:
                os.kill(process.pid, signal.SIGCONT)
        with Updater(trainer.model, llm) as updater:
            updater.update(trainer.version)
        assert_fresh()
        on_rank_0(lambda: llm.llm_engine.engine_core.shutdown())

    run_ranks(train)


def test_an_async_llm_of_smollm2_with_a_request_in_flight(tmp_path):
    async def train(rank, join):
        async def from_engine(work):
            result = await work() if rank == 0 else None
            return on_rank_0(lambda: result)

        async def finish(outputs, tokens):
            """Takes `tokens` more than there are now."""
            had = len((await anext(outputs)).outputs[0].token_ids)
            async for output in outputs:
                if len(output.outputs[0].token_ids) >= had + tokens:
                    await outputs.aclose()
                    return sample_of(output)

        arguments = vllm.AsyncEngineArgs(tiny.SMOLLM2, **SETTINGS)
        engine = vllm.AsyncLLMEngine.from_engine_args(arguments) if rank == 0 else None
        join()
        trainer = Trainer(tiny.SMOLLM2, learning_rate=1e-4)
        with Updater(trainer.model, engine, requests="keep") as updater:
            version = trainer.step()
            with pytest.raises(reshard.InputError, match=r"event loop waits .*asyncio\.to_thread"):
                updater.update(version)
            trainer.assert_stale(await from_engine(lambda: generate_async(engine)))

            outputs = stream(engine, 900) if rank == 0 else None
            await from_engine(lambda: anext(outputs))
            report = await asyncio.to_thread(updater.update, version)
            assert (report.level, report.fallbacks) == (3, {})
            assert_goes_on_with_new_weights(trainer, await from_engine(lambda: finish(outputs, 8)))

            await asyncio.to_thread(updater.update, trainer.step())
        trainer.assert_fresh(await from_engine(lambda: generate_async(engine)))
        folder = trainer.save(tmp_path / "last")
        assert await from_engine(lambda: engine.collective_rpc("differences_from", args=(folder,))) == [[]]
        on_rank_0(lambda: engine.shutdown())

    run_ranks(lambda rank, join: asyncio.run(train(rank, join)))
