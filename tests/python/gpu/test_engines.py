"""The tracer, on a model whose weights are on a GPU."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import reshard
import simulated_cuda
from holders import A_WHILE, assert_holds, module, options, refused, step, weights
from jobs import assert_same_bits, run
from reshard import _core
from reshard._engines import ModelAdapter, TracedSink


class Model(torch.nn.Module):
    """Has a matrix that it transposes after loading; a vector that it computes; and a padded cube."""

    def __init__(self, device):
        super().__init__()
        for name, shape in ("matrix", (37, 50)), ("vector", (9,)), ("cube", (5, 3, 16)):
            self.add_module(name, torch.nn.Module())
            self.get_submodule(name).weight = torch.nn.Parameter(torch.ones(shape).to(device), requires_grad=False)

    def load_weights(self, tensors):
        for name, tensor in tensors:
            weight = self.get_submodule(name).weight.data
            if name == "matrix":
                weight.copy_(tensor)
            elif name == "vector":
                weight.copy_(tensor * 2)
            else:
                weight[:4].copy_(tensor)
                weight[4:].zero_()


class Repacking(ModelAdapter):
    def as_loaded(self, layer):
        forms = {"weight": torch.nn.Parameter(torch.empty(37, 50, device="meta"))}
        return forms if self.repacks(layer) else super().as_loaded(layer)

    def repacks(self, layer):
        return layer is self.model.matrix

    def repack(self, layer):
        layer.weight = torch.nn.Parameter(layer.weight.data.T.contiguous(), requires_grad=False)


def started(device, version=0):
    model = Model(device)
    model.load_weights(weights(version).items())
    Repacking(model).repack(model.matrix)
    return model


def assert_serves(model, version):
    assert_same_bits(*({n: p.cpu() for n, p in one.named_parameters()} for one in (model, started("cpu", version))))


@pytest.mark.parametrize("level, check, staged", [(3, False, False), (3, True, False), (2, False, False), (3, 0, True)])
def test_an_engine_equals_a_cold_start_at_its_old_addresses(gpus, address, level, check, staged):
    def trainer(rank):
        model = module()
        with reshard.Sender(model, address, options=options(group_bytes=64)) as sender:
            step(model, 1)
            sender.send(1)

    def engine(rank):
        model = started("cuda")
        addresses = [parameter.data_ptr() for parameter in model.parameters()]
        sink = TracedSink(Repacking(model), level=level, check=bool(check))
        with reshard.Receiver(sink, address, staged=staged, options=options()) as receiver:
            with torch.cuda.stream(torch.cuda.Stream()):
                assert (receiver.receive().device_bytes == 0) == staged
                if staged:
                    receiver.swap()
            assert_serves(model, 1)
            assert [parameter.data_ptr() for parameter in model.parameters()] == addresses
            if level == 3:
                assert list(sink.fallback_reasons()) == ["vector"]
                assert receiver.audit().bytes == model.cube.weight.nbytes + model.vector.weight.nbytes

    run(gpus.job(trainer), gpus.job(engine, first=1))


def test_a_loader_with_threads_does_not_overtake_the_engines_stream(gpus):
    class Threaded(torch.nn.Module):
        """Like SGLang's, it loads host tensors on a pool."""

        def __init__(self):
            super().__init__()
            self.inner = module()

        def load_weights(self, tensors):
            for name, tensor in tensors:
                if tensor.is_cpu:
                    with ThreadPoolExecutor() as pool:
                        pool.submit(self.inner.get_parameter(name).data.copy_, tensor).result()
                else:
                    self.inner.get_parameter(name).data.copy_(tensor)

    def test():
        model, stale = Threaded(), module(version=9)
        sink = TracedSink(ModelAdapter(model), level=2)
        sender = reshard.Sender(module(version=1), "127.0.0.1:0")
        with sender, reshard.Receiver(sink, sender.address, staged=True) as receiver:
            sender.send(1)
            receiver.receive()
            with torch.cuda.stream(torch.cuda.Stream()):
                torch.cuda._sleep(A_WHILE)
                model.inner.matrix.data.copy_(stale.matrix.data)
                receiver.swap()
            assert_holds(model.inner, 1)

    gpus.alone(test)


@pytest.mark.parametrize("level", [2, 3])
@pytest.mark.parametrize("when", ["from the start", "once connected"])
def test_an_engine_that_sleeps_is_not_touched(simulated, level, when):
    def test():
        model = started("cuda")

        def sleep(now):
            for parameter in model.parameters() if now == when else ():
                simulated_cuda.unmap(parameter)

        torch.cuda.current_stream().synchronize()
        sleep("from the start")
        sink = TracedSink(Repacking(model), level=level)
        with reshard.Sender(module(), "127.0.0.1:0") as sender, reshard.Receiver(sink, sender.address):
            if when == "once connected":
                sender.send(1)
            sleep("once connected")
            assert not sink.has_weights()
            refused(lambda: sender.send(2), "the engine is asleep")

    simulated.alone(test)


def test_the_driver_tells_sleeping_memory_from_mapped(real):
    """Sleep leaves addresses that are reserved, with nothing behind them."""

    def test():
        tensor, address, zero = torch.ones(1, device="cuda"), ctypes.c_uint64(), ctypes.c_uint64()
        reserve = ctypes.CDLL("libcuda.so.1").cuMemAddressReserve
        assert reserve(ctypes.byref(address), ctypes.c_size_t(2 << 20), zero, zero, zero) == 0
        assert _core.is_mapped(0, tensor.data_ptr())
        assert not _core.is_mapped(0, address.value)

    real.alone(test)
