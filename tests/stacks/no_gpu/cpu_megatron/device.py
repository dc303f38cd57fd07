"""Megatron names CUDA wherever it means its device. Here that leads to the CPU."""

import contextlib
import functools

import torch
from torch.utils._device import _device_constructors


class Queue:
    """A stream or an event. Nothing is ever pending."""

    def __init__(self, *args, **kwargs):
        pass

    def record_event(self):
        return self

    record = synchronize = wait = wait_event = wait_stream = __init__


def _on_the_host(make):
    @functools.wraps(make)
    def call(*args, device=None, pin_memory=False, **kwargs):
        return make(*args, device="cpu" if str(device) == "cuda" else device, **kwargs)

    return call


def _type(tensor, *args, **kwargs):
    """The optimizer knows a parameter's dtype by this name."""
    result = torch._C.TensorBase.type(tensor, *args, **kwargs)
    return result.replace("torch.", "torch.cuda.") if isinstance(result, str) else result


def install():
    _device_constructors()  # It remembers the functions that `with torch.device(...)` acts on.
    for name in "empty", "tensor", "zeros":
        setattr(torch, name, _on_the_host(getattr(torch, name)))
    torch.Tensor.type = _type
    torch.Tensor.cuda = lambda tensor, *args, **kwargs: tensor
    torch.nn.Module.cuda = lambda module, device=None: module
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.Stream = torch.cuda.Event = torch.cuda.current_stream = Queue
    torch.cuda.stream = contextlib.nullcontext
    torch.cuda.synchronize = torch.cuda.set_device = lambda device=None: None
    torch.cuda.get_rng_state = torch.get_rng_state
