from collections.abc import Sequence

from reshard._layout import Buffer, Offer


class DirtyTensors:
    """The tensors of a rank that failed updates have left incomplete. It outlasts connections."""

    def __init__(self) -> None:
        self._spoilt: frozenset[str] = frozenset()
        self._written: frozenset[str] = frozenset()
        self._held: frozenset[str] = frozenset()

    def expect(self, buffers: Sequence[Buffer], offer: Offer) -> None:
        """From now on, updates write what `offer` covers of `buffers`."""
        self._held = frozenset(piece.name for buffer in buffers for piece in buffer.pieces)
        self._written = self._held if offer.only is None else self._held & offer.only

    @property
    def is_partial(self) -> bool:
        return len(self._written) < len(self._held)

    @property
    def will_be_mended(self) -> bool:
        return self._spoilt <= self._written

    def spoil(self) -> None:
        self._spoilt |= self._written

    def spoil_all(self) -> None:
        self._spoilt |= self._held

    def mend(self) -> None:
        """After a commit, which an update gets only if it leaves no damage."""
        self._spoilt = frozenset()
