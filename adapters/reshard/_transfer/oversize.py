"""Finds a tensor that is too large for an engine which takes it whole, and whose loaders would cut it unnoticed.

Each rank's loader reads only its own part, so it takes all of them to see that none reads the end.
"""

from collections.abc import Iterable, Sequence

from reshard._core import Session
from reshard._endpoints import Sink
from reshard._errors import InputError
from reshard._layout import Offer
from reshard._rendezvous.wire import bits_of


def refuse_oversize(session: Session, offer: Offer, sinks: Sequence[Sink]) -> None:
    """Collective. Sets of tensors travel as bits, since a model may have tens of thousands."""
    names = [name for name in offer.tensors if offer.only is None or name in offer.only]

    def as_bits(chosen: Iterable[str]) -> str:
        members = set(chosen)
        return f"{int('0' + ''.join('01'[name in members] for name in reversed(names)), 2):x}"

    def tell() -> str:
        reads = [pair for sink in sinks for pair in sink.loader_reads().items()]
        return f"{as_bits(name for name, _ in reads)} {as_bits(name for name, to_the_end in reads if to_the_end)}"

    texts = session.gather("listing what the loaders read", tell)

    def refuse() -> str:
        begun = ended = 0
        for text in texts if sinks else ():  # Only an engine's ranks have the offer.
            some, _, all_the_way = text.partition(" ")
            begun, ended = begun | bits_of(some, len(names)), ended | bits_of(all_the_way, len(names))
        if begun & ~ended:
            name = names[(begun & ~ended).bit_length() - 1]
            shape = list(offer.tensors[name].shape)
            raise InputError(
                f"{name} of shape {shape} is too large: no rank of the engine loads all the way to its end"
            )
        return ""

    session.gather("checking sizes", refuse)
