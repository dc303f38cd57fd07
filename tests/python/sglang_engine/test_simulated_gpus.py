"""The real SGLang's server, unpickler and loaders, once its weights have been moved to simulated GPUs.

It is still the CPU edition that chose the layers, so this says nothing of the repacking for CUDA's kernels.
"""

import pytest
import torch
from sglang.srt.managers.scheduler import Scheduler

import launching
import reshard
import simulated_cuda
from checkpoints import Trainer, assert_ranks_equal, read, versions
from jobs import Job, run
from launching import ADMIN_KEY, API_KEY
from reshard.sglang import LOADER, Server, Updater, update_weights
from reshard.sglang._client import SglangClient

pytestmark = pytest.mark.skipif(bool(simulated_cuda.why_not()), reason=str(simulated_cuda.why_not()))


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return versions("qwen3_moe", tmp_path_factory.mktemp("qwen3_moe"), count=7)


@pytest.fixture(scope="module")
def running(folders):
    def before():
        loop, tensors_of = Scheduler.run_event_loop, launching.tensors_of

        def on_a_gpu(scheduler):
            simulated_cuda.install(visible="3,2")
            torch.cuda.set_device(torch.distributed.get_rank())
            simulated_cuda.move(scheduler.tp_worker.model_runner.model, "cuda")
            torch.cuda.current_stream().synchronize()
            torch.cuda.set_stream(torch.cuda.Stream())  # As SGLang does on a GPU.
            loop(scheduler)

        def saved(model):
            opens = {"ipc opens": torch.tensor(simulated_cuda.count("ipc opens"))}
            return {name: tensor.cpu() for name, tensor in tensors_of(model).items()} | opens

        Scheduler.run_event_loop, launching.tensors_of = on_a_gpu, saved

    with launching.server(folders[0], tp_size=2, custom_weight_loader=[LOADER], before=before) as running:
        yield running


def server(running):
    return Server(running.url, api_key=API_KEY, admin_api_key=ADMIN_KEY)


@pytest.mark.parametrize(
    "version, level, settings, opens_ours",
    [
        (1, 1, {}, False),
        (2, 1, {"cuda_ipc": True}, True),
        (3, 2, {}, False),
        (4, 2, {"cuda_ipc": True}, True),
        (5, 3, {}, True),
        (6, 3, {"staged": True}, False),
    ],
)
def test_every_level(running, folders, version, level, settings, opens_ours):
    def train(rank):
        simulated_cuda.install(visible="2", shareable=True)
        call = SglangClient._call
        SglangClient._call = lambda *arguments, **fields: call(*arguments, **fields) | {"device": "cuda"}
        tensors = {name: tensor.to("cuda") for name, tensor in read(folders[version]).items()}
        if level == 1:
            update_weights(tensors.items(), server(running), version, bucket_megabytes=0.05, **settings)
            return
        trainer = Trainer([tensors] * len(folders))
        with Updater(trainer, server(running), level=level, bucket_megabytes=0.05, **settings) as updater:
            assert updater.update(version).device_bytes > 0
            if level == 3:
                assert updater.audit().bytes > 0

    before = [rank["ipc opens"] for rank in running.tensors()]
    run(Job(train, distributed=False))
    served = running.tensors()
    assert [bool(rank["ipc opens"] > old) for rank, old in zip(served, before, strict=True)] == [opens_ours] * 2
    assert_ranks_equal(served, running.fresh_load(folders[version]))


def test_cuda_ipc_is_refused_for_an_engine_on_the_cpu(running, folders):
    def train(rank):
        simulated_cuda.install()
        with pytest.raises(reshard.InputError, match="cuda_ipc needs SGLang at"):
            Updater(Trainer(folders), server(running), level=2, cuda_ipc=True)

    run(Job(train, distributed=False))
