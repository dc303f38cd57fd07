"""A source for the models whose shards we cannot read in place."""

from collections.abc import Iterable, Mapping, Sequence

import torch

from reshard import Buffer, InputError, Source

HEAD = "lm_head.weight"


class ExportedSource(Source):
    """Every rank sees each whole tensor that verl exports, and one of them keeps it, on the host.

    So a rank holds about as much as a shard, however large the model is.
    """

    def __init__(self, rank: int, world_size: int, *, tied_head: bool) -> None:
        self._rank = rank
        self._world_size = world_size
        self._tied_head = tied_head
        self._kept: dict[str, torch.Tensor] = {}
        self._names: dict[str, None] = {}  # Of all ranks' tensors, in order.

    @torch.no_grad()
    def refill(self, exported: Iterable[tuple[str, torch.Tensor]]) -> None:
        """Collective, as draining verl's exporter is."""
        names: dict[str, None] = {}
        held = [0] * self._world_size
        for name, tensor in exported:
            # A tied head comes under its own name or, from a last pipeline stage, as the embedding once more.
            if name in names or (self._tied_head and name == HEAD):
                continue
            names[name] = None
            keeper = held.index(min(held))
            held[keeper] += tensor.nbytes
            if keeper == self._rank:
                self._keep(name, tensor)
        if self._names and list(names) != list(self._names):
            changed = sorted(names.keys() ^ self._names.keys()) or "their order"
            raise InputError(f"verl exports other tensors than in the first update: {changed}")
        self._names = names

    def _keep(self, name: str, tensor: torch.Tensor) -> None:
        if name not in self._kept:
            self._kept[name] = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        kept = self._kept[name]
        if (kept.shape, kept.dtype) != (tensor.shape, tensor.dtype):
            raise InputError(
                f"verl exports {name} as {tensor.dtype} {list(tensor.shape)}, not {kept.dtype} {list(kept.shape)}"
            )
        kept.copy_(tensor)

    def describe(self) -> Sequence[Buffer]:
        return [Buffer.holding(name, tensor.shape, tensor.dtype) for name, tensor in self._kept.items()]

    def aliases(self) -> Mapping[str, str]:
        embeddings = [name for name in self._names if name.endswith("embed_tokens.weight")]
        return {HEAD: embeddings[0]} if self._tied_head and embeddings else {}

    def acquire(self, version: int) -> Sequence[torch.Tensor]:
        return list(self._kept.values())
