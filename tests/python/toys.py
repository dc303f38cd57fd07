"""Sources, sinks and modules that are quick to make."""

import json
import time

import torch

import reshard
from jobs import Job, run

SHAPE = (37, 50)


def weights(version):
    return torch.arange(SHAPE[0] * SHAPE[1], dtype=torch.float32).view(SHAPE) + 10_000 * version


def part(size, rank, ranks):
    return range(size * rank // ranks, size * (rank + 1) // ranks)


class Rows(reshard.Source):
    """Holds some rows of `weights`, made anew for each version."""

    def __init__(self, rank=0, ranks=1):
        self.rows = part(SHAPE[0], rank, ranks)
        self.calls = []

    def describe(self):
        return [reshard.Buffer.holding("w", SHAPE, torch.float32, (self.rows, range(SHAPE[1])))]

    def acquire(self, version):
        self.calls.append(f"acquire {version}")
        self.tensor = weights(version)[self.rows.start : self.rows.stop].clone()
        return [self.tensor]

    def release(self):
        self.calls.append("release")
        self.tensor.fill_(torch.nan)


class Columns(reshard.Sink):
    """Holds some columns of `weights`, transposed, and then a row of padding."""

    def __init__(self, rank=0, ranks=1):
        self.columns = part(SHAPE[1], rank, ranks)
        self.tensor = torch.full((len(self.columns) + 1, SHAPE[0]), -1.0)
        self.calls = []

    def describe(self, offer):
        assert offer.tensors == {"w": reshard.TensorInfo(SHAPE, torch.float32)}
        piece = reshard.Piece("w", SHAPE, (range(SHAPE[0]), self.columns), strides=(1, SHAPE[0]))
        padding = range(self.tensor.numel() - SHAPE[0], self.tensor.numel())
        return [reshard.Buffer("w.T", torch.float32, tuple(self.tensor.shape), [piece], [padding])]

    def begin(self, version):
        self.calls.append(f"begin {version}")
        return [self.tensor]

    def commit(self, version):
        self.calls.append(f"commit {version}")

    def abort(self, aftermath):
        self.calls.append(f"abort {aftermath}")

    def weights(self):
        return [self.tensor]

    def holds(self, version):
        wanted = weights(version).T[self.columns.start : self.columns.stop]
        return torch.equal(self.tensor[:-1], wanted) and not self.tensor[-1].any()

    def is_untouched(self):
        return bool((self.tensor == -1).all())


def module(**tensors):
    holder = torch.nn.Module()
    for name, tensor in tensors.items():
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        holder.register_parameter(name, tensor if is_parameter else torch.nn.Parameter(tensor, requires_grad=False))
    return holder


def failure_of(action):
    """Such as "InputError: " and the message."""
    try:
        action()
    except reshard.Error as error:
        return f"{type(error).__name__}: {error}"
    raise AssertionError("it did not fail")


def until(done):
    while not done():
        time.sleep(0.01)


def alone(test):
    """Runs it in a process of its own."""
    run(Job(lambda rank: test(), distributed=False), seconds=60)


def framed(message):
    """As it is sent at the rendezvous."""
    text = json.dumps(message).encode()
    return len(text).to_bytes(4, "little") + text
