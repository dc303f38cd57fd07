"""What processes say of themselves, and what follows from all of it."""

import itertools
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from reshard._errors import InputError
from reshard._options import SHARED, Options
from reshard._rendezvous.wire import MalformedError, Message, Wire, checked, number_of, text_of
from reshard._utils.arguments import MOST_RANKS, MOST_REPLICAS

SIDES = ("trainer", "engine")
TRAINER_GROUP = -1  # The room of the trainer's ranks alone. Those above have their replicas' numbers.
LOWEST_GROUP_ID = -(1 << 62)  # Those below the crew's are for convoys, and each is used once.


@dataclass(frozen=True)
class JoinRequest:
    room: int
    ranks: dict[str, list[tuple[int, int]]]  # For each side, the ranks here, each with the side's size as it was told.
    host: str  # Equal for processes that can share memory.
    options: dict[str, Any]  # The timeout, and the shared ones that are not at their defaults.
    config: str | None  # The engine's.

    @staticmethod
    def from_json(fields: Message) -> "JoinRequest":
        room = number_of(fields.get("room"), LOWEST_GROUP_ID, MOST_REPLICAS - 1)
        sides = checked(fields.get("ranks"), dict)
        ranks = {side: [rank_of(pair) for pair in checked(sides.get(side), list)] for side in SIDES}
        if len(ranks["trainer"]) > 1 or not any(ranks.values()) or (room == TRAINER_GROUP and ranks["engine"]):
            raise MalformedError("a card has ranks that no process can have")
        return JoinRequest(room, ranks, text_of(fields.get("host")), options_of(fields), config_of(fields))

    @property
    def place(self) -> tuple[int, int]:
        """Processes are numbered in this order: the trainer's first."""
        return min((index, rank) for index, side in enumerate(SIDES) for rank, _ in self.ranks[side])

    @property
    def name(self) -> str:
        return f"{SIDES[self.place[0]]} rank {self.place[1]}"


@dataclass(frozen=True)
class Membership:
    names: list[str]  # Of each process.
    trainer_ranks: int
    options: dict[str, Any]
    config: str | None
    is_one_host: bool

    @staticmethod
    def of(cards: Sequence[JoinRequest]) -> "Membership":
        return Membership(
            [card.name for card in cards],
            sum(len(card.ranks["trainer"]) for card in cards),
            shared_options(cards),
            next((card.config for card in cards if card.config), None),
            len({card.host for card in cards}) == 1,
        )

    @staticmethod
    def from_json(fields: Message) -> "Membership":
        names = [text_of(name) for name in checked(fields.get("names"), list)]
        if not all(re.fullmatch("(trainer|engine) rank [0-9]{1,9}", name) for name in names):
            raise MalformedError("a roster has a name that no process can have")
        trainer_ranks = number_of(fields.get("trainer_ranks"), 1, len(names))
        is_one_host = checked(fields.get("is_one_host"), bool)
        return Membership(names, trainer_ranks, options_of(fields), config_of(fields), is_one_host)


@dataclass(frozen=True)
class JoinResult:
    card: JoinRequest  # This process's.
    process: int
    roster: Membership
    wires: list[Wire]  # The host has one to each guest.
    own_ip: str  # On the way to the others.


def rank_of(pair: object) -> tuple[int, int]:
    if len(numbers := checked(pair, list)) != 2:
        raise MalformedError("a card has a rank without a size")
    size = number_of(numbers[1], 1, MOST_RANKS)
    return number_of(numbers[0], 0, size - 1), size


def options_of(fields: Message) -> dict[str, Any]:
    options: dict[str, Any] = checked(fields.get("options"), dict)
    if "timeout" not in options or not options.keys() <= {"timeout", *SHARED}:
        raise MalformedError("a message has the wrong options")
    try:
        Options(**options)
    except InputError as error:
        raise MalformedError(f"a message has a wrong option: {error}") from error
    return options


def config_of(fields: Message) -> str | None:
    return None if fields.get("config") is None else text_of(fields["config"])


def shared_options(cards: Sequence[JoinRequest]) -> dict[str, Any]:
    setters: dict[str, JoinRequest] = {}
    for card in cards:
        for key in card.options.keys() & SHARED:
            first = setters.setdefault(key, card)
            if (value := card.options[key]) != first.options[key]:
                earlier = f"{first.options[key]!r:.200} on {first.name}"
                raise InputError(f"the option {key} is {earlier}, but {value!r:.200} on {card.name}")
    # Only process 0 can tell who is silent, so no other may give up before it does.
    timeout = min(card.options["timeout"] for card in cards)
    return {key: card.options[key] for key, card in setters.items()} | {"timeout": timeout}


def check_ranks(cards: Sequence[JoinRequest]) -> None:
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


def absentees(cards: Collection[JoinRequest], sides: Sequence[str]) -> str:
    """Such as "trainer rank 1 and engine ranks 0, 2", or "" if all have come."""
    phrases = []
    for side in sides:
        sizes = dict(pair for card in cards for pair in card.ranks[side])
        if not sizes:
            phrases.append(f"the {side}")
        elif (count := max(sizes.values()) - len(sizes)) > 0:
            first = itertools.islice((str(rank) for rank in itertools.count() if rank not in sizes), min(count, 8))
            more = f" (and {count - 8} more)" if count > 8 else ""
            phrases.append(f"{side} rank{'s' * (count > 1)} {', '.join(first)}{more}")
    return " and ".join(phrases)
