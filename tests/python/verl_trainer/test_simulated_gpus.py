"""verl's workers and vLLM's, once they have been trained and started on the CPU, and given simulated GPUs.

verl itself still takes them for CPUs. Only the plug-in is told otherwise.
"""

from unittest import mock

import pytest
import torch

from verl_jobs import AWAKE, FSDP2, MEGATRON, PLUG_IN, STANDALONE, VLLM, job, make_model, setting, train

# isort: split
import simulated_cuda
from jobs import assert_same_bits
from test_updates import BLOCKS, FP8, MERGED_LORA

pytestmark = pytest.mark.skipif(bool(simulated_cuda.why_not()), reason=str(simulated_cuda.why_not()))


def give_a_gpu(trainer):
    """As under Ray, it sees only its own."""
    simulated_cuda.install(visible=str(trainer.rank))
    for module in "_settings", "_actor":
        mock.patch(f"reshard.verl.{module}.get_device_name", lambda: "cuda").start()
    mock.patch("reshard.verl._settings.get_device_id", torch.cuda.current_device).start()
    to = torch.nn.Module.to  # PyTorch has no pinned memory here.
    torch.nn.Module.to = lambda module, *arguments, non_blocking=False: to(module, *arguments)


def load_back(trainer):
    engine = trainer.actor.engine
    engine.to("cpu:0", optimizer=False, grad=False)
    for chunk in engine.module if isinstance(engine.module, list) else ():
        simulated_cuda.move(chunk, "cuda")
    if not isinstance(engine.module, list):
        engine.module.to("cuda")


def move_to_a_gpu(worker, visible):
    simulated_cuda.install(visible=visible)
    worker.device = torch.device("cuda", worker.rank)
    simulated_cuda.move(worker.get_model(), worker.device)
    torch.cuda.current_stream(worker.device).synchronize()


def blank(worker):
    for parameter in worker.get_model().parameters():
        parameter.data.copy_(torch.zeros(parameter.shape).to(parameter.dtype))
    torch.cuda.current_stream(worker.device).synchronize()


def counts(_):
    return simulated_cuda.count("ipc opens"), simulated_cuda.count("device bytes")


@pytest.mark.parametrize(
    ("overrides", "visible"),
    [
        ([*FSDP2, *MERGED_LORA, FP8], "0,1"),
        ([*MEGATRON, "actor.megatron.tensor_model_parallel_size=2", *STANDALONE], "2,3"),
    ],
    ids=["fsdp2, lora to fp8, colocated", "megatron, standalone"],
)
def test_a_trainer_that_is_offloaded_and_then_not(tmp_path, overrides, visible):
    folder = make_model(tmp_path / "model", "qwen2", **BLOCKS)
    with job(folder, *PLUG_IN, *overrides, *VLLM, AWAKE, setting("audit", True)) as run:
        (replica,) = run.manager.replicas
        run.trainers.apply(train)
        wanted = replica.fresh_load(run.save_checkpoint())
        run.trainers.apply(give_a_gpu)
        replica.ranks.apply(move_to_a_gpu, visible)
        for step in (1, 2):
            if step == 2:
                run.trainers.apply(load_back)
            replica.ranks.apply(blank)
            run.manager.update_weights(step)
            for got, expected in zip(replica.tensors(), wanted, strict=True):
                assert_same_bits(got, expected)
            # The buckets went by CUDA IPC, and are freed: a ring would take 2 MiB.
            assert all(opens > 0 and size < 2 << 20 for opens, size in replica.ranks.apply(counts))
            assert all(0 < size < 2 << 20 for _, size in run.trainers.apply(counts))
