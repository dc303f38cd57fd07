"""The store of the trainer's default process group.

It can outlive the ranks, as when torchrun restarts them, so what a rank finds there may be an earlier run's. To tell,
a rank takes a number as it arrives, and rank 0 notes on what it posts how many numbers had been taken by then.
"""

import itertools
import json
import secrets
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch.distributed as dist

ARRIVALS = "reshard/arrivals"


@dataclass
class Run:
    """What a rank keeps for as long as its process group lasts."""

    name: str | None  # Rank 0 chooses it.
    is_known_to_all: bool = False
    counters: defaultdict[str, Iterator[int]] = field(default_factory=lambda: defaultdict(itertools.count))


class Notice(NamedTuple):
    arrivals: int  # A rank with this number or a lower one knows that it is of its own run.
    fields: dict[str, Any]


_runs: WeakKeyDictionary[Any, Run] = WeakKeyDictionary()


def current_run() -> Run:
    return _runs.setdefault(dist.group.WORLD, Run(secrets.token_hex(8) if dist.get_rank() == 0 else None))


def default_store() -> Any:
    return dist.distributed_c10d._get_default_store()


def arrive(store: Any) -> int:
    return int(store.add(ARRIVALS, 1))


def post(store: Any, key: str, fields: dict[str, Any]) -> None:
    """Rank 0 repeats it for as long as it waits for others to read it."""
    store.set(key, json.dumps(Notice(store.add(ARRIVALS, 0), fields)))


def read(store: Any, key: str) -> Notice:
    return Notice(*json.loads(store.get(key))) if store.check([key]) else Notice(0, {})
