"""Reads offloaded parameters from the copies that Megatron or verl keeps on the host."""

from collections.abc import Mapping
from typing import Any

import torch

from reshard._errors import InputError
from reshard._trainers.megatron.inventory import DescribedTensor
from reshard._utils.cuda import finish, gpu_among


class HostViews:
    """Offloading shrinks a flat buffer's storage to nothing. Its parameters keep their shapes and offsets."""

    def __init__(self) -> None:
        self._made_for: list[int] = []
        self._views: list[torch.Tensor | None] = []

    def replace(
        self, weights: list[DescribedTensor], tensors: list[torch.Tensor], offloaded: list[Any]
    ) -> list[torch.Tensor]:
        """`tensors`, with views of the host's copies for those that lie in the flat buffers `offloaded`."""
        hosts = {flat.param_data.untyped_storage(): (flat.param_data, _host_copy(flat)) for flat in offloaded}
        addresses = [0 if copy is None else copy.data_ptr() for _, copy in hosts.values()]
        addresses += map(torch.Tensor.data_ptr, tensors)
        if addresses != self._made_for:
            self._views = [_host_view(w.name, tensor, hosts) for w, tensor in zip(weights, tensors, strict=True)]
            self._made_for = addresses
        return [tensor if view is None else view for tensor, view in zip(tensors, self._views, strict=True)]


def _host_view(
    name: str, tensor: torch.Tensor, hosts: Mapping[torch.UntypedStorage, tuple[torch.Tensor, torch.Tensor | None]]
) -> torch.Tensor | None:
    if not is_freed(tensor):
        return None
    flat, copy = hosts.get(tensor.untyped_storage(), (tensor, None))
    if copy is None:
        raise InputError(f"{name} is offloaded, and neither Megatron nor verl keeps a host copy of it; load it")
    start = tensor.storage_offset() - flat.storage_offset()
    return copy[start : start + tensor.numel()].view(tensor.shape)


def is_freed(tensor: torch.Tensor) -> bool:
    return tensor.untyped_storage().nbytes() == 0


def _host_copy(flat: Any) -> torch.Tensor | None:
    data = flat.param_data
    megatrons, verls = getattr(flat, "param_data_cpu", None), getattr(data, "cpu_data", None)
    if megatrons is not None and verls is not None:
        raise InputError(
            "an offloaded buffer has two host copies, param_data_cpu and param_data.cpu_data, and nothing says which "
            "is the newer; offload in one way only"
        )
    finish(gpu_among([data]))  # Megatron does not wait for its copy.
    copy = verls if megatrons is None else megatrons
    return copy if copy is not None and (copy.shape, copy.dtype) == (data.shape, data.dtype) else None
