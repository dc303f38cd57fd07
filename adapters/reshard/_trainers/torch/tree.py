"""Walks a module by the names that it had before it was wrapped."""

from collections.abc import Iterator

import torch
from torch.nn.parallel import DataParallel, DistributedDataParallel

# What torch.compile, FSDP1 and activation checkpointing call the module that they wrap.
WRAPPED = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")


def is_wrapped(parent: torch.nn.Module, name: str) -> bool:
    return name in WRAPPED or (name == "module" and isinstance(parent, DistributedDataParallel | DataParallel))


def walk(module: torch.nn.Module, prefix: str = "") -> Iterator[tuple[str, torch.nn.Module]]:
    """Each module with the prefix of its tensors' names. One that is in several places comes for each."""
    yield prefix, module
    for name, child in module._modules.items():
        if child is not None:
            yield from walk(child, prefix if is_wrapped(module, name) else f"{prefix}{name}.")


def unwrap(module: torch.nn.Module) -> torch.nn.Module:
    for name, child in module._modules.items():
        if child is not None and is_wrapped(module, name):
            return unwrap(child)
    return module
