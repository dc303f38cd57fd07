"""Modules on a GPU, whose weights are written and read as late as a stream allows."""

import pytest
import torch

import reshard
from jobs import assert_same_bits

SHAPES = {"matrix": (37, 50), "vector": (9,), "cube": (4, 3, 16)}
A_WHILE = 30_000_000  # In a GPU's cycles.


def weights(version, dtype=torch.float32):
    generator = torch.Generator().manual_seed(version)
    return {name: torch.randn(shape, generator=generator).to(dtype) for name, shape in SHAPES.items()}


def module(device="cuda", dtype=torch.float32, version=0):
    holder = torch.nn.Module()
    for name, tensor in weights(version, dtype).items():
        holder.register_parameter(name, torch.nn.Parameter(tensor.to(device), requires_grad=False))
    return holder


def copy_late(pairs):
    """Only queues the copies, on the current stream."""
    pairs = [(target, source.to(target.device)) for target, source in pairs]
    torch.cuda._sleep(A_WHILE)
    for target, source in pairs:
        target.copy_(source)


def step(model, version):
    copy_late((model.get_parameter(name).data, tensor) for name, tensor in weights(version).items())


def state(model):
    return {name: tensor.detach().cpu() for name, tensor in model.named_parameters()}


def assert_holds(model, version):
    assert_same_bits(state(model), weights(version, model.matrix.dtype))


def options(**given):
    return reshard.Options(**{"timeout": 60, "threads": 1} | given)


def refused(action, match):
    with pytest.raises(reshard.InputError, match=match):
        action()
