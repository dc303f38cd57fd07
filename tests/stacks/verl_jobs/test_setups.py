"""Ways to run vLLM that each need a job of their own."""

import socket

import pytest

import inside
import main_ppo
import on_vllm
import quantised
import tiny

pytestmark = [pytest.mark.slow, main_ppo.needs_vllm]


def test_an_fp8_replica_on_two_hosts(tmp_path):
    """It never generates, as there is no stand-in for FP8's kernels."""

    def connection(worker):
        transfer = worker.rollout._updater._transfer
        return socket.gethostname(), transfer.sender.address.partition(":")[0], transfer._options.fan_out

    sizes = dict(hidden_size=128, head_dim=128, num_attention_heads=2, moe_intermediate_size=256)
    model = tiny.save(tmp_path / "model", "qwen3_moe", **tiny.EXPERTS | sizes)
    arguments = """
        @rollout.quantization=fp8 @rollout.dtype=bfloat16 @rollout.tensor_model_parallel_size=2
        +@rollout.engine_kwargs.vllm.worker_extension_cls=fp8_extension.WorkerExtension
        +@rollout.checkpoint_engine.engine_kwargs.reshard.transport=network trainer.nnodes=2 trainer.n_gpus_per_node=1
    """
    words = main_ppo.recipe("README.md", "external_lib"), on_vllm.ARGUMENTS, main_ppo.FSDP2, arguments
    with main_ppo.start(model, *words, environment=on_vllm.ENVIRONMENT, hosts=2) as job:
        next(job.updates())
        assert job.run(inside.differences_after, quantised.quantise_model) == []
        job.run(inside.change_weights)
        assert job.run(inside.differences_after, quantised.quantise_model)
        metrics = job.run(inside.update)
        assert (metrics["reshard/level"], metrics["reshard/fallback_tensors"]) == (3, 0)
        assert job.run(inside.differences_after, quantised.quantise_model) == []

        (first, *rest), (second, *same) = job.run(inside.on_trainer_ranks, connection)
        assert first != second and rest == same == [first, True]
        assert set(job.run(inside.on_engine_ranks, 0, lambda model: socket.gethostname())) == {first, second}


@pytest.mark.parametrize("placement", ["colocated", "standalone"])
def test_separate_servers_for_prefill_and_decode(placement, tmp_path):
    def helpers_have_receivers(trainer):
        helpers = inside.manager_of(trainer).replicas[0].workers
        return inside.on_workers(helpers, lambda helper: helper.checkpoint_engine._receiver is not None)

    model = tiny.save(tmp_path / "model", "qwen3", tie_word_embeddings=True)
    arguments = "@rollout.tensor_model_parallel_size=1 @rollout.disaggregation.enabled=true"
    words = [main_ppo.recipe(*on_vllm.RECIPE), on_vllm.ARGUMENTS, main_ppo.FSDP2, arguments]
    if placement == "standalone":
        backend = main_ppo.recipe("docs/verl.md", "backend=", "custom_backend_module")
        words += [backend, main_ppo.STANDALONE, "trainer.n_gpus_per_node=1"]
    with main_ppo.start(model, *words, environment=on_vllm.ENVIRONMENT | dict(VERL_LOGGING_LEVEL="WARN")) as job:
        next(job.updates())
        job.run(inside.assert_fresh)
        job.run(inside.change_weights)
        job.run(inside.assert_stale)
        assert job.run(inside.update)["reshard/level"] == 0
        job.run(inside.assert_fresh)
        assert job.run(inside.on_servers, 0, lambda server: server.global_steps) == [1, 1]
        job.await_output("Updating by verl's own path: prefill and decode run on separate servers")
        if placement == "standalone":
            assert job.run(helpers_have_receivers) == [True, True]
            job.run(inside.on_trainer_ranks, lambda worker: worker.checkpoint_engine._updater.close())
            assert job.run(helpers_have_receivers) == [False, False]
            job.run(inside.step_and_update)
