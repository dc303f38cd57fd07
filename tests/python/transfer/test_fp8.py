"""Real FSDP trainers update a sink that asks for block FP8, which must equal their own gather, quantised whole."""

import pytest
import torch
import transformers
from safetensors.torch import load, save
from torch.distributed.fsdp import FullyShardedDataParallel

import reshard
from jobs import Job, assert_same_bits, run
from models import gathered, shard, steps
from quantised import SIZES, is_projection, quantise_model


class InBlocks(reshard.Sink):
    def describe(self, offer):
        self.tensors, self.commits = {}, []
        for name, info in offer.tensors.items():
            self.tensors[name] = torch.zeros(info.shape, dtype=torch.bfloat16)
            if is_projection(name):
                self.tensors[name] = torch.zeros(info.shape, dtype=torch.float8_e4m3fn)
                self.tensors[f"{name}_scale_inv"] = torch.zeros([-(-size // 128) for size in info.shape])
        return [reshard.Buffer.holding(name, tensor.shape, tensor.dtype) for name, tensor in self.tensors.items()]

    def begin(self, version):
        return list(self.tensors.values())

    def commit(self, version):
        self.commits.append({name: tensor.clone() for name, tensor in self.tensors.items()})


def trainer():
    torch.manual_seed(0)
    return transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**SIZES | {"hidden_size": 140}, use_cache=False))


def fsdp1(model):
    return FullyShardedDataParallel(model, device_id=torch.device("cpu"))


@pytest.mark.parametrize(
    ("wrap", "settings"), [(shard, {"transport": "network"}), (fsdp1, {"power_of_two_scales": True})], ids=["2", "1"]
)
def test_uneven_shards_and_a_nan_in_one_of_them(wrap, settings, address):
    def train(rank):
        model, states = wrap(trainer()), []
        with reshard.Sender(model, address) as sender:
            for version in steps(model, 2):
                sender.send(version)
                states.append(gathered(model))
            for parameter in model.parameters() if rank == 1 else ():
                getattr(parameter, "_local_tensor", parameter).data.fill_(torch.nan)
            with pytest.raises(reshard.InputError, match=r"_proj\.weight cannot be quantised: it has a NaN"):
                sender.send(3)
        return states

    def serve(rank):
        sink = InBlocks()
        with reshard.Receiver(sink, address, rank=0, world_size=1, options=reshard.Options(**settings)) as receiver:
            receiver.receive()
            receiver.receive()
            with pytest.raises(reshard.InputError, match="it has a NaN"):
                receiver.receive()
            assert receiver.version == 2
            assert_same_bits(sink.tensors, sink.commits[-1])
        return [save(tensors) for tensors in sink.commits]  # Pickle cannot carry FP8.

    (states, *_), (commits,) = run(Job(train, 3), Job(serve, distributed=False))
    for state, got in zip(states, commits, strict=True):
        assert_same_bits(load(got), quantise_model(state, settings.get("power_of_two_scales", False)))
