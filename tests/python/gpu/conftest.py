"""Each test runs twice: over the simulator, and on a real GPU. `-k real` picks the latter."""

import functools
import os
from dataclasses import dataclass

import pytest
import torch

import simulated_cuda
from jobs import Job, run


@functools.cache
def real_gpus():
    """Counted in another process, as CUDA does not survive a fork."""
    [[count]] = run(Job(lambda rank: torch.cuda.is_available() and torch.cuda.device_count(), distributed=False))
    return int(count)


@dataclass
class Gpus:
    is_simulated: bool

    def job(self, function, ranks=1, *, first=0, distributed=False, **simulation):
        """Rank r has the GPU `first + r` as its current one, or as many real ones as there are, in turn."""
        count = 4 if self.is_simulated else real_gpus()

        def on_a_gpu(rank):
            if self.is_simulated:
                simulated_cuda.install(**simulation)
            os.environ["NCCL_SOCKET_IFNAME"] = "lo"
            torch.cuda.set_device((first + rank) % count)
            return function(rank)

        return Job(on_a_gpu, ranks, distributed)

    def alone(self, test):
        run(self.job(lambda rank: test()))


def gpus_of(kind):
    if kind == "simulated" and (why := simulated_cuda.why_not()):
        pytest.skip(why)
    if kind == "real" and not real_gpus():
        pytest.skip("PyTorch finds no GPU")
    return Gpus(kind == "simulated")


@pytest.fixture(params=["simulated", "real"])
def gpus(request):
    return gpus_of(request.param)


@pytest.fixture(params=["simulated"])
def simulated(request):
    """For what needs several GPUs, or the simulator's counters and faults."""
    return gpus_of(request.param)


@pytest.fixture(params=["real"])
def real(request):
    """For what needs autograd or collectives."""
    return gpus_of(request.param)
