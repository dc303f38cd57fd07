"""main_ppo with Megatron on two ranks, which they share with vLLM of TP 2. Each class follows one job, in order.

The weights that the engine is compared with are those that Megatron-Bridge exports.
"""

import contextlib
import re

import pytest

import cpu_megatron
import inside
import main_ppo
import on_vllm
import tiny

SIZES = dict(
    tp="tensor_model_parallel_size",
    pp="pipeline_model_parallel_size",
    ep="expert_model_parallel_size",
    etp="expert_tensor_parallel_size",
)


def layout(**sizes):
    return {f"actor.megatron.{name}": sizes.get(short, 1) for short, name in SIZES.items()}


@contextlib.contextmanager
def trained(model, settings):
    """A job that has made two steps, with what was found after each update."""
    arguments = [main_ppo.recipe(*on_vllm.RECIPE), on_vllm.ARGUMENTS, "@rollout.tensor_model_parallel_size=2"]
    arguments += [
        "model_engine=megatron",
        cpu_megatron.UNFUSED,
        *(f"@{key}={value}" for key, value in settings.items()),
    ]
    with main_ppo.start(model, *arguments, environment=on_vllm.ENVIRONMENT | cpu_megatron.ENVIRONMENT) as job:
        job.steps = [(step, job.run(inside.look)) for step in job.updates()]
        yield job


def assert_follows_training(job, level):
    assert [step for step, _ in job.steps] == [0, 1, 2]
    for step, [(served, gap, differences)] in job.steps:
        assert (served, differences) == (step, []) and gap < inside.FRESH
    output = job.await_output("step:2")
    assert min(map(float, re.findall(r"actor/grad_norm:(?:np.float64\()?([\d.]+)", output))) > 0
    assert re.findall(r"actor/reshard/level:(?:np.float64\()?(\d)", output) == [str(level)] * 2


def assert_updates_in_place(job):
    metrics = job.run(inside.step_and_update)
    assert (metrics["reshard/level"], metrics["reshard/fallback_tensors"]) == (3, 0)


def start_anew(job, settings):
    """Megatron keeps its process groups for as long as the process lives, unless it is told."""

    def forget_the_layout(worker):
        from megatron.core import parallel_state

        parallel_state.destroy_model_parallel()

    job.run(inside.on_trainer_ranks, forget_the_layout)
    job.run(inside.reconfigure, settings)


class TestDense:
    @pytest.fixture(scope="class")
    @classmethod
    def job(cls, tmp_path_factory):
        model = tiny.save(tmp_path_factory.mktemp("dense") / "model", "qwen3", tie_word_embeddings=True)
        with trained(model, layout(tp=2)) as job:
            yield job

    def test_the_engine_follows_each_step_of_training(self, job):
        assert_follows_training(job, level=3)

    def test_an_update_that_is_left_out_is_noticed(self, job):
        job.run(inside.change_weights)
        job.run(inside.assert_stale)
        job.run(inside.update)
        job.run(inside.assert_fresh)

    @pytest.mark.parametrize("sizes", [dict(pp=2), {}], ids=["PP 2", "DP 2"])
    def test_other_layouts(self, job, sizes):
        start_anew(job, layout(**sizes))
        assert_updates_in_place(job)

    def test_merged_lora_is_left_to_verl(self, job):
        lora = dict(rank=4, merge=True, target_modules=["linear_proj"], lora_B_init_method="xavier")
        start_anew(job, layout(tp=2) | {f"model.lora.{key}": value for key, value in lora.items()})
        assert job.run(inside.step_and_update)["reshard/level"] == 0
        job.await_output("as only Megatron-Bridge merges its LoRA")


def test_a_model_without_a_family_is_read_in_place(tmp_path):
    with trained(tiny.save(tmp_path / "model", "gemma"), layout(tp=2)) as job:
        assert_follows_training(job, level=3)
