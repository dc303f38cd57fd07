"""What processes say of themselves, and what follows from all of it."""

import secrets
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from reshard._errors import InputError
from reshard._meeting.wire import Wire

# Raised with any change to what is said here, or in reshard._link.
PROTOCOL = 1
SIGN_KEY = "reshard/sign"
SIDES = ("trainer", "engine")


@dataclass(frozen=True)
class Card:
    ranks: dict[str, list[tuple[int, int]]]  # For each side, the ranks here, each with the side's size as it was told.
    host: str  # Equal for processes that can share memory.
    options: dict[str, Any]  # The shared ones that are not at their defaults.
    config: str | None  # The engine's.

    @staticmethod
    def from_json(fields: dict[str, Any]) -> "Card":
        """Raises ValueError for what is no card."""
        try:
            ranks = {side: [(int(rank), int(size)) for rank, size in fields["ranks"][side]] for side in SIDES}
            card = Card(ranks, str(fields["host"]), dict(fields["options"]), fields["config"])
        except (KeyError, TypeError, OverflowError) as error:
            raise ValueError(error) from error
        pairs = [pair for side in SIDES for pair in ranks[side]]
        if not pairs or not all(0 <= rank < size <= 1 << 20 for rank, size in pairs):
            raise ValueError(ranks)
        return card

    @property
    def place(self) -> tuple[int, int]:
        """Processes are numbered in this order: the trainer's first."""
        return min((index, rank) for index, side in enumerate(SIDES) for rank, _ in self.ranks[side])

    @property
    def name(self) -> str:
        return f"{SIDES[self.place[0]]} rank {self.place[1]}"


@dataclass(frozen=True)
class Roster:
    names: list[str]  # Of each process.
    trainer_ranks: int
    options: dict[str, Any]
    config: str | None
    gloo_prefix: str | None  # In the store, if any bytes go over the network.

    @staticmethod
    def of(cards: Sequence[Card]) -> "Roster":
        options = shared_options(cards)
        networked = options.get("transport") == "network" or len({card.host for card in cards}) > 1
        return Roster(
            [card.name for card in cards],
            sum(len(card.ranks["trainer"]) for card in cards),
            options,
            next((card.config for card in cards if card.config), None),
            f"reshard/gloo/{secrets.token_hex(8)}" if networked and len(cards) > 1 else None,
        )


@dataclass(frozen=True)
class Meeting:
    process: int
    roster: Roster
    wires: list[Wire]  # The host has one to each guest.
    open_store: Callable[[], dist.Store]


def shared_options(cards: Sequence[Card]) -> dict[str, Any]:
    setters: dict[str, Card] = {}
    for card in cards:
        for key, value in card.options.items():
            first = setters.setdefault(key, card)
            if value != first.options[key]:
                earlier = f"{first.options[key]!r:.200} on {first.name}"
                raise InputError(f"the option {key} is {earlier}, but {value!r:.200} on {card.name}")
    return {key: card.options[key] for key, card in setters.items()}


def check_ranks(cards: Sequence[Card]) -> None:
    for side in SIDES:
        pairs = [pair for card in cards for pair in card.ranks[side]]
        for rank, size in pairs:
            if size != pairs[0][1]:
                first, first_size = pairs[0]
                raise InputError(f"{side} rank {first} has a world_size of {first_size}, but rank {rank} has {size}")
        for rank, count in Counter(rank for rank, _ in pairs).items():
            if count > 1:
                hint = ", and each copy of the engine its own replica" if side == "engine" else ""
                raise InputError(f"{side} rank {rank} joined {count} times; give each process its own rank{hint}")


def absentees(cards: Iterable[Card]) -> str:
    """Such as "trainer rank 1 and engine ranks 0, 2", or "" if all have come."""
    cards = list(cards)
    phrases = []
    for side in SIDES:
        sizes = dict(pair for card in cards for pair in card.ranks[side])
        missing = [str(rank) for rank in range(max(sizes.values(), default=0)) if rank not in sizes]
        if not sizes:
            phrases.append(f"the {side}")
        elif missing:
            more = f" (and {len(missing) - 8} more)" if len(missing) > 8 else ""
            phrases.append(f"{side} rank{'s' * (len(missing) > 1)} {', '.join(missing[:8])}{more}")
    return " and ".join(phrases)
