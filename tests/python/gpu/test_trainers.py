"""FSDP on CUDA tensors."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffload, CPUOffloadPolicy, FullyShardedDataParallel, _runtime_utils, fully_shard

import reshard
from holders import assert_holds, copy_late, module, options, state, weights
from jobs import assert_same_bits, run


class Fsdp1:
    def __init__(self, model):
        self.model = FullyShardedDataParallel(model, device_id=next(model.parameters()).device)
        _runtime_utils._lazy_init(self.model, self.model)
        self.side_stream = self.model._unshard_stream

    def pairs(self, version, rank):
        flat = torch.cat([tensor.view(-1) for tensor in weights(version).values()])
        shard = self.model._handle.flat_param._local_shard
        return [(shard[: len(flat.chunk(2)[rank])], flat.chunk(2)[rank])]

    def move(self, device):
        """As verl does."""
        self.model._handle.flat_param_to(torch.device(device))
        self.model._handle.flat_param._local_shard = self.model._handle.flat_param.data


class Fsdp2:
    def __init__(self, model):
        self.model = fully_shard(model, mesh=DeviceMesh.from_group(dist.group.WORLD, "cuda"))
        self.model._get_fsdp_state()._lazy_init()
        self.side_stream = self.model._get_fsdp_state()._comm_ctx.all_gather_stream

    def pairs(self, version, rank):
        shards = {name: parameter._local_tensor.data for name, parameter in self.model.named_parameters()}
        return [(shards[name], tensor.chunk(2)[rank]) for name, tensor in weights(version).items()]

    def move(self, device):
        self.model.to(device)


@pytest.mark.parametrize("starts_offloaded", [False, True])
@pytest.mark.parametrize("kind", [Fsdp1, Fsdp2])
def test_shards_offloaded_or_not_and_side_streams(gpus, address, kind, starts_offloaded):
    devices = ["cpu", "cuda", "cpu"] if starts_offloaded else ["cuda", "cpu", "cuda"]

    def trainer(rank):
        fsdp = kind(module().requires_grad_())
        with reshard.Sender(fsdp.model, address, options=options()) as sender:
            for version, device in enumerate(devices, 1):
                fsdp.move(device)
                with torch.cuda.stream(fsdp.side_stream):
                    copy_late(fsdp.pairs(version, rank))
                assert sender.send(version).device_bytes > 0

    def engine(rank):
        model = module(dtype=torch.bfloat16)
        with reshard.Receiver(model, address, options=options()) as receiver:
            for _ in devices:
                assert_holds(model, receiver.receive().version)

    run(gpus.job(trainer, 2, distributed=True), gpus.job(engine))


WRAPPERS = {
    "fsdp1": lambda model: FullyShardedDataParallel(model, device_id=0),
    "fsdp1-offloaded": lambda model: FullyShardedDataParallel(model, device_id=0, cpu_offload=CPUOffload(True)),
    "fsdp2": fully_shard,
    "fsdp2-offloaded": lambda model: fully_shard(model, offload_policy=CPUOffloadPolicy()),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_training(real, wrapper):
    def build():
        return torch.nn.Sequential(torch.nn.Linear(40, 72), torch.nn.Tanh(), torch.nn.Linear(72, 8))

    def test():
        dist.init_process_group("cpu:gloo,cuda:nccl", store=dist.HashStore(), rank=0, world_size=1)
        model, engine = WRAPPERS[wrapper](build()), build().to("cuda")
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        with reshard.Sender(model, "127.0.0.1:0") as sender, reshard.Receiver(engine, sender.address):
            for version in range(3):
                model(torch.randn(4, 40, device="cuda")).sum().backward()
                optimizer.step()
                sender.send(version)
                wanted = {name: getattr(t, "_local_tensor", t).cpu() for name, t in model.state_dict().items()}
                assert_same_bits(state(engine), wanted)

    real.alone(test)
