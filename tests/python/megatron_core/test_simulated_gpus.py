"""Megatron's chunks, once they have been trained on the CPU and moved to a simulated GPU."""

import pytest
import torch

import reshard
import simulated_cuda
from cpu_training import Trainer, model_folder
from jobs import Job, assert_same_bits, run


def whole_tensors(chunks):
    sender = reshard.Sender(chunks, "127.0.0.1:0", config=model_folder("mistral") / "config.json")
    with sender, reshard.TensorReceiver(sender.address) as receiver:
        sending = sender.send(1, blocking=False)
        tensors = {name: tensor.clone() for group in receiver.receive() for name, tensor in group}
        return tensors, sending.result()


@pytest.mark.skipif(bool(simulated_cuda.why_not()), reason=str(simulated_cuda.why_not()))
def test_the_gpu_is_found_and_a_side_stream_is_joined():
    def test(rank):
        trainer = Trainer("mistral", distributed=True)
        trainer.step()
        wanted, on_host = whole_tensors(trainer.chunks)

        simulated_cuda.install()
        (chunk,) = trainer.chunks
        simulated_cuda.move(chunk, "cuda:2")
        parameters = [parameter.data for parameter in chunk.parameters()]
        values = [parameter.clone() for parameter in parameters]
        for parameter in parameters:
            parameter.zero_()
        torch.cuda.current_stream(2).synchronize()
        chunk.bucket_groups[0].communication_stream = stream = torch.cuda.Stream(2)
        with torch.cuda.stream(stream):
            torch.cuda._sleep(100_000_000)
            torch._foreach_copy_(parameters, values)

        tensors, on_gpu = whole_tensors(trainer.chunks)
        assert_same_bits(tensors, wanted)
        assert on_host.device_bytes == 0 < on_gpu.device_bytes

    run(Job(test))
