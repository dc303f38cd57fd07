"""How a source offers an adapter to be merged. This mirrors interface/lora.h."""

from collections.abc import Mapping

from reshard._layout import TensorInfo

A, B, SCALE = ".lora_A", ".lora_B", ".lora_scale"


def once_merged(tensors: Mapping[str, TensorInfo]) -> dict[str, TensorInfo]:
    """What an engine is offered of them."""
    return {
        name: info
        for name, info in tensors.items()
        if not (name.endswith((A, B, SCALE)) and name.rpartition(".")[0] in tensors)
    }
