"""Quantising and merging LoRA from CUDA tensors, against PyTorch and PEFT on the CPU."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

import reshard
from holders import copy_late, options, refused
from jobs import assert_same_bits, run

pytest.importorskip("transformers")
from quantised import quantise, uneven_noise

SHAPE = (300, 144)  # Its second row of blocks straddles two ranks.


class InBlocks(reshard.Sink):
    def describe(self, offer):
        self.tensors = {
            "weight": torch.zeros(SHAPE).to(torch.float8_e4m3fn).to("cuda"),
            "weight_scale_inv": torch.zeros(3, 2).to("cuda"),
        }
        return [reshard.Buffer.holding(name, tensor.shape, tensor.dtype) for name, tensor in self.tensors.items()]

    def begin(self, version):
        return list(self.tensors.values())

    def commit(self, version):
        pass

    def assert_holds(self, matrix):
        got = {name: tensor.cpu() for name, tensor in self.tensors.items()}
        assert_same_bits(got, dict(zip(got, quantise(matrix), strict=True)))


def matrix(version):
    return uneven_noise(SHAPE, torch.Generator().manual_seed(version))


def test_shards_are_quantised_wherever_they_are_and_a_nan_is_refused(gpus, address):
    def trainer(rank):
        model = torch.nn.Linear(*SHAPE[::-1], bias=False).to("cuda")
        fully_shard(model, mesh=DeviceMesh.from_group(dist.group.WORLD, "cuda"))
        with reshard.Sender(model, address, options=options()) as sender:
            for version, device in enumerate(["cuda", "cpu" if rank == 0 else "cuda", "cuda"], 1):
                shard = model.to(device).weight._local_tensor.data
                copy_late([(shard, matrix(version).chunk(2)[rank])])
                sender.send(version)
            copy_late([(shard, torch.full(shard.shape, torch.nan if rank == 1 else 1.0))])
            refused(lambda: sender.send(4), "weight cannot be quantised: it has a NaN")

    def engine(rank):
        sink = InBlocks()
        with reshard.Receiver(sink, address, rank=0, world_size=1, options=options(device="cuda")) as receiver:
            for _ in range(3):
                sink.assert_holds(matrix(receiver.receive().version))
            refused(receiver.receive, "it has a NaN")
            assert receiver.version == 3
            sink.assert_holds(matrix(3))

    run(gpus.job(trainer, 2, distributed=True), gpus.job(engine))


def test_an_adapter_is_merged_as_peft_merges_it(gpus):
    peft = pytest.importorskip("peft")

    def build():
        return torch.nn.Sequential(torch.nn.Linear(144, 40), torch.nn.Linear(40, 200))

    def test():
        config = peft.LoraConfig(target_modules=["0"], r=5, lora_alpha=7, init_lora_weights=False)
        on_cpu = peft.get_peft_model(build(), config)
        model, engine = copy.deepcopy(on_cpu).to("cuda"), build().to("cuda")
        with reshard.Sender(model, "127.0.0.1:0") as sender, reshard.Receiver(engine, sender.address):
            for version in 1, 2:
                for name, factor in on_cpu.named_parameters():
                    if "lora_" in name:
                        copy_late([(model.get_parameter(name).data, factor.data.normal_(std=0.2))])
                sender.send(version)
                wanted = copy.deepcopy(on_cpu).merge_and_unload().state_dict()
                got = {name: tensor.detach().cpu() for name, tensor in engine.named_parameters()}
                torch.testing.assert_close(got, dict(wanted), rtol=0, atol=1e-6)

    gpus.alone(test)
