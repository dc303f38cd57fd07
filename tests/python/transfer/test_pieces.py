"""Pieces that interleave or have an addend, against PyTorch's own indexing and arithmetic."""

import itertools

import torch

import reshard
from jobs import Job, assert_same_bits, run

FLOATS = torch.float32, torch.bfloat16, torch.float16
STACK = (3, 70, 2 * 40)  # Experts, inputs, and gate and up in turn.


def held_norm(dtype):
    """Every finite number of a 16-bit type that F16 can hold with 1 added, or many of F32's."""
    if dtype == torch.float32:
        return torch.randn(1 << 16, generator=torch.Generator().manual_seed(0))
    every = torch.arange(-(1 << 15), 1 << 15).to(torch.int16).view(dtype)
    return torch.where(every.abs() < 60_000, every, 0)


def stack():
    return torch.randn(STACK, generator=torch.Generator().manual_seed(1))


def hub_tensors():
    """The sum is taken in the trainer's type and then cast, as in Megatron-Bridge's export."""
    norms = {f"{held} to {to}": (held_norm(held) + 1).to(to) for held, to in itertools.product(FLOATS, FLOATS)}
    return norms | {"stack": stack().bfloat16()}


class Trainer(reshard.Source):
    """Holds half of each norm, less 1; and half of the stack's gates and then of its ups, transposed."""

    def __init__(self, rank):
        self.held = []
        half = range(rank << 15, (rank + 1) << 15)
        for held, to in itertools.product(FLOATS, FLOATS):
            piece = reshard.Piece(f"{held} to {to}", (1 << 16,), (half,), addend=1)
            self.held.append((held_norm(held)[half.start : half.stop], [piece]))
        experts, inputs, _ = STACK
        columns = [range(40 * rank + way, 40 * (rank + 1), 2) for way in (0, 1)]
        fused = torch.cat([stack()[:, :, list(some)] for some in columns], 2).mT.contiguous()
        box, strides = (range(experts), range(inputs)), (40 * inputs, 1, inputs)
        pieces = [reshard.Piece("stack", STACK, (*box, columns[way]), way * 20 * inputs, strides) for way in (0, 1)]
        self.held.append((fused, pieces))

    def describe(self):
        return [
            reshard.Buffer(pieces[0].name, tensor.dtype, tuple(tensor.shape), pieces) for tensor, pieces in self.held
        ]

    def acquire(self, version):
        return [tensor for tensor, _ in self.held]


class Engine(reshard.Sink):
    def __init__(self):
        self.tensors = {name: torch.zeros_like(tensor) for name, tensor in hub_tensors().items()}

    def describe(self, offer):
        return [
            reshard.Buffer.holding(name, tuple(tensor.shape), tensor.dtype, tuple(map(range, tensor.shape)))
            for name, tensor in self.tensors.items()
        ]

    def begin(self, version):
        return self.weights()

    def weights(self):
        return list(self.tensors.values())


def test_an_update_gives_the_hubs_values(address):
    def trainer(rank):
        with reshard.Sender(Trainer(rank), address) as sender:
            sender.send(1)

    def engine(rank):
        sink = Engine()
        receiver = reshard.Receiver(sink, address)
        receiver.receive()
        assert_same_bits(sink.tensors, hub_tensors())
        receiver.audit()

    run(Job(trainer, 2), Job(engine, distributed=False))
