from collections.abc import Sequence, Set

from reshard._layout import Buffer, Offer


class WeightRecord:
    """The version of an engine rank's weights, and the tensors that failures have left dirty. It outlasts connections.

    A tensor is dirty if it may be partly written. That matters since an update with `only` rewrites just some tensors.
    """

    def __init__(self) -> None:
        self.version: int | None = None
        self._held: frozenset[str] = frozenset()
        self._updated: frozenset[str] = frozenset()
        self._dirty: frozenset[str] = frozenset()

    def expect(self, buffers: Sequence[Buffer], offer: Offer, left: Set[str]) -> None:
        """From now on, updates write what `offer` covers of `buffers`, and nothing of the parts that are `left`."""
        described = frozenset(piece.name for buffer in buffers for piece in buffer.pieces)
        self._held = described.union(f"{name} (left)" for name in left)
        self._updated = described if offer.only is None else described & offer.only

    @property
    def is_partial(self) -> bool:
        """Whether updates leave out some of the rank's tensors."""
        return len(self._updated) < len(self._held)

    @property
    def is_repairable(self) -> bool:
        """Whether an update would rewrite every dirty tensor."""
        return self._dirty <= self._updated

    def mark_incomplete(self) -> None:
        self.version, self._dirty = None, self._dirty | self._updated

    def mark_all_dirty(self) -> None:
        self.version, self._dirty = None, self._dirty | self._held

    def commit(self, version: int) -> None:
        """An update gets this far only if it leaves no tensor dirty."""
        self.version, self._dirty = version, frozenset()
