"""Whole tensors in groups of a bounded size, one for each call to the engine."""

from collections.abc import AsyncIterable, AsyncIterator, Collection, Hashable, Iterable, Iterator, Sequence

import torch

from reshard import InputError
from reshard._transfer.whole_tensors import match_of

Named = tuple[str, torch.Tensor]


def check_only(only: Collection[str], names: Collection[str]) -> None:
    """Raises InputError unless `only` is some of the trainer's `names`, and parts no pair."""
    if absent := [name for name in only if name not in names]:
        raise InputError(f"the option 'only' has {min(absent)}, but the trainer does not")
    check_pairs(only, [name for name in names if name not in only], "the option 'only' has")


def check_pairs(sent: Iterable[str], others: Iterable[str], subject: str) -> None:
    pairs = {pair: name for name in sent if (pair := match_of(name))}
    for name in others:
        if (pair := match_of(name)) in pairs:
            raise InputError(f"{subject} {pairs[pair]}, so it needs {name} too: SGLang joins them")


class _Grouper:
    """Only names and global sizes decide where a group ends, so every rank gets the same groups."""

    def __init__(self, limit: int, fusion_groups: Sequence[Sequence[str]] = ()) -> None:
        if limit <= 0:
            raise ValueError(f"bucket_bytes must be greater than 0, got {limit}")
        self._limit = limit
        self._fusion_groups = fusion_groups
        self._group: list[Named] = []
        self._size = 0
        self._waiting: dict[Hashable, list[Named]] = {}
        self._promised: set[Hashable] = set()

    def add(self, name: str, tensor: torch.Tensor) -> Iterator[list[Named]]:
        # A view would keep its whole base alive, and its producer may write there again before the group is used.
        named = (name, tensor if tensor._base is None else tensor.clone())
        key, count = self._set_of(name)
        self._waiting.setdefault(key, []).append(named)
        if len(self._waiting[key]) == count:
            yield from self._place(self._waiting.pop(key))

    def finish(self) -> Iterator[list[Named]]:
        if lone := [name for key in self._waiting if key in self._promised for name, _ in self._waiting[key]]:
            raise ValueError(f"the rest of the fusion groups of {', '.join(lone)} never came")
        for run in self._waiting.values():  # As in a DeepSeek with no q_a_proj.
            yield from self._place(run)
        if self._group:
            yield self._group

    def _set_of(self, name: str) -> tuple[Hashable, int]:
        for suffixes in self._fusion_groups:
            for suffix in suffixes:
                if name.endswith(suffix):
                    key = (name.removesuffix(suffix), tuple(suffixes))
                    self._promised.add(key)
                    return key, len(suffixes)
        pair = match_of(name)
        return pair, 1 if pair is None else 2

    def _place(self, run: list[Named]) -> Iterator[list[Named]]:
        size = sum(tensor.numel() * tensor.element_size() for _, tensor in run)
        if self._group and self._size + size > self._limit:
            yield self._group
            self._group, self._size = [], 0
        self._group += run
        self._size += size


def groups(named_tensors: Iterable[Named], bucket_bytes: int) -> Iterator[list[Named]]:
    grouper = _Grouper(bucket_bytes)
    for name, tensor in named_tensors:
        yield from grouper.add(name, tensor)
    yield from grouper.finish()


async def get_named_tensor_buckets(
    iterable: Iterable[Named] | AsyncIterable[Named], bucket_bytes: int, fusion_groups: Sequence[Sequence[str]] = ()
) -> AsyncIterator[list[Named]]:
    """A drop-in for verl's function of this name: lists of at most `bucket_bytes`, in order, or one larger tensor.

    Tensors whose names differ only in the suffixes of one of `fusion_groups` share a list. Unlike in verl, so do the
    pairs that SGLang is known to join, such as DeepSeek's q_a_proj and kv_a_proj_with_mqa.
    """
    grouper = _Grouper(bucket_bytes, fusion_groups)
    if isinstance(iterable, AsyncIterable):
        async for name, tensor in iterable:
            for group in grouper.add(name, tensor):
                yield group
    else:
        for name, tensor in iterable:
            for group in grouper.add(name, tensor):
                yield group
    for group in grouper.finish():
        yield group
