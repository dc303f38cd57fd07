"""The real vLLM's loaders and post-processing, once its weights have been moved to simulated GPUs.

It is still the CPU platform that chose the layers, so this says nothing of the repacking for CUDA's kernels.
"""

import vllm_ranks  # noqa: F401

# isort: split
import pytest
import torch

import reshard
import simulated_cuda
from checkpoints import MODELS, Files, versions
from jobs import Job, assert_same_bits, run
from vllm_ranks import configure, fresh_load, step, tensors_of, workers

pytestmark = pytest.mark.skipif(bool(simulated_cuda.why_not()), reason=str(simulated_cuda.why_not()))


class OnGpu(Files):
    def acquire(self, version):
        return [tensor.to("cuda") for tensor in super().acquire(version)]


@pytest.mark.parametrize("family, level", [("qwen2", 3), ("qwen3_moe", 3), ("mixtral", 2)])
def test_workers_on_gpus(family, level, tmp_path, address):
    folders = versions(MODELS / family, tmp_path)

    def trainer(rank):
        simulated_cuda.install(visible="1")
        with reshard.Sender(OnGpu(folders), address, options=reshard.Options(timeout=60)) as sender:
            for version in (1, 2):
                sender.send(version)

    def engine(worker):
        wanted = {version: tensors_of(fresh_load(worker, folders[version])) for version in (1, 2)}
        model, worker.device = worker.model_runner.get_model(), torch.device("cuda", worker.rank)
        simulated_cuda.install()
        simulated_cuda.move(model, worker.device)
        torch.cuda.current_stream(worker.device).synchronize()
        torch.cuda.set_stream(torch.cuda.Stream(worker.device))  # As vLLM does on a GPU.
        for version in (1, 2):
            worker.reshard_receive(address, level=level, timeout=60)
            assert_same_bits({name: tensor.cpu() for name, tensor in tensors_of(model).items()}, wanted[version])
        assert step(worker, "audit").audit.version == 2
        assert simulated_cuda.count("ipc opens") == 3  # When connecting, and again for each update.

    run(Job(trainer, distributed=False), workers(configure(folders[0], tp=2), engine))
