"""Refuses weights that a cast by PyTorch would make infinite. The core checks the casts that it does itself."""

from collections.abc import Iterable

import torch

from reshard._errors import InputError

_FLOATS = torch.float16, torch.bfloat16, torch.float32, torch.float64


def narrowest(dtypes: Iterable[torch.dtype]) -> torch.dtype | None:
    """Quantised types do not count, as their scales keep values in range."""
    return min((dtype for dtype in dtypes if dtype in _FLOATS), key=lambda one: torch.finfo(one).max, default=None)


def check_fits(name: str, tensor: torch.Tensor, dtype: torch.dtype | None) -> None:
    if dtype is None or dtype not in _FLOATS or tensor.dtype not in _FLOATS or not tensor.numel():
        return
    if (most := torch.finfo(dtype).max) >= torch.finfo(tensor.dtype).max:
        return
    tensor = tensor.detach()
    if all(abs(end.item()) <= most for end in tensor.aminmax()):  # A NaN hides the ends, and fails this too.
        return
    if (lost := tensor[tensor.isfinite() & tensor.to(dtype).isinf()]).numel():
        raise InputError(
            f"{name} has the value {lost[0].item():g}, which would be infinite in the engine's {dtype}; "
            "run the engine in a type with a wider range"
        )


def check_all_fit(tensors: Iterable[tuple[str, torch.Tensor]], dtype: torch.dtype | None) -> None:
    """For an engine of which only the model's type is known. It keeps the scales of quantised weights wider."""
    for name, tensor in tensors:
        if "_scale" not in name.rpartition(".")[2]:
            check_fits(name, tensor, dtype)
