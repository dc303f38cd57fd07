"""Says why a tensor's bytes cannot be used where they lie."""

import torch


def why_freed(tensor: torch.Tensor, extent: int) -> str | None:
    """`extent` counts the elements from its first to its last."""
    needed = (int(tensor.storage_offset()) + extent) * tensor.element_size()
    if (held := tensor.untyped_storage().nbytes()) < needed:
        return f"has been freed or offloaded: its storage has {held} bytes, and it needs {needed}"
    return None


def why_not_plain(tensor: torch.Tensor) -> str | None:
    """A tensor is plain if its bytes are its values."""
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return f"is a {type(tensor).__name__}, whose bytes cannot be used in place"
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg():
        return "is sparse, quantised, nested, conjugated or negated, so its bytes cannot be used in place"
    return None
