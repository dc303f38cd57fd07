"""Keeping verl's whole tensors, a share on each rank."""

import pytest
import torch

from reshard import InputError
from reshard.verl._exported import ExportedSource

EMBEDDING = "model.embed_tokens.weight"


def exported(sizes):
    """As an exporter may, it uses one buffer for all."""
    buffer = torch.empty(max(size for _, size in sizes))
    return ((name, buffer[:size].fill_(size)) for name, size in sizes)


def test_each_tensor_is_kept_once_and_the_shares_are_even():
    sizes = [(EMBEDDING, 9), ("a", 4), ("b", 5), ("c", 2), ("d", 3), (EMBEDDING, 9), ("lm_head.weight", 9)]
    shares = []
    for rank in range(2):
        source = ExportedSource(rank, 2, tied_head=True)
        source.refill(exported(sizes))
        shares.append({b.name: t.tolist() for b, t in zip(source.describe(), source.acquire(1), strict=True)})
        assert source.aliases() == {"lm_head.weight": EMBEDDING}
    assert shares == [{EMBEDDING: [9] * 9, "c": [2] * 2}, {"a": [4] * 4, "b": [5] * 5, "d": [3] * 3}]


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ([("a", 4)], r"other tensors than in the first update: \['b'\]"),
        ([("a", 4), ("b", 1)], r"exports b as .* \[1\]"),
    ],
)
def test_a_change_between_updates_is_refused(second, message):
    source = ExportedSource(0, 1, tied_head=False)
    source.refill(exported([("a", 4), ("b", 5)]))
    with pytest.raises(InputError, match=message):
        source.refill(exported(second))
