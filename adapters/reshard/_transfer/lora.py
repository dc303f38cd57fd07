"""How a source offers an adapter to be merged. This mirrors interface/lora.h."""

from collections.abc import Mapping, Sequence

from reshard._core import Layout, Session
from reshard._endpoints import Source
from reshard._errors import InputError
from reshard._layout import TensorInfo
from reshard._rendezvous.wire import bits_of

A, B, SCALE = ".lora_A", ".lora_B", ".lora_scale"


def once_merged(tensors: Mapping[str, TensorInfo]) -> dict[str, TensorInfo]:
    """What an engine is offered of them."""
    return {
        name: info
        for name, info in tensors.items()
        if not (name.endswith((A, B, SCALE)) and name.rpartition(".")[0] in tensors)
    }


def agree_on_frozen(session: Session, layout: Layout, sources: Sequence[Source]) -> list[str]:
    """Collective. The names travel as bits, since a model may have tens of thousands."""

    def tell() -> str:
        own = set().union(*(source.frozen() for source in sources))
        if own and (unknown := own - layout.tensors().keys()):
            raise InputError(f"frozen() names {min(unknown)!r}, which the source does not have")
        return f"{int(''.join('01'[name in own] for name in layout.tensors()), 2):x}" if own else "0"

    if not (texts := set(session.gather("listing frozen tensors", tell)) - {"0"}):
        return []
    names, bits = list(layout.tensors()), 0
    for text in texts:
        bits |= bits_of(text, len(names))
    return [name for name, bit in zip(reversed(names), f"{bits:b}"[::-1], strict=False) if bit == "1"]
