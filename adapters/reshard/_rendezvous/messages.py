"""What a process says of itself to join a group, and what follows from the requests of all."""

import itertools
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from reshard._errors import InputError
from reshard._options import SHARED, Options
from reshard._rendezvous.wire import MalformedError, Message, Wire, checked, number_of, text_of
from reshard._utils.arguments import MOST_RANKS, MOST_REPLICAS

SIDES = ("trainer", "engine")
TRAINER_GROUP = -1  # The id of the trainer's ranks alone. Those above are the replicas' numbers.
LOWEST_GROUP_ID = -(1 << 62)  # Those below the trainer's are for fan-out, and each is used once.
STATUS_SECONDS = 0.5  # How often the server repeats whom it waits for, so that a client can tell if it has frozen.


@dataclass(frozen=True)
class JoinRequest:
    group_id: int
    ranks: dict[str, list[tuple[int, int]]]  # For each side, the ranks here, each with the side's size as it was told.
    host: str  # Equal for processes that can share memory.
    options: dict[str, Any]  # The timeout, and the shared ones that are not at their defaults.
    config: str | None  # The engine's.

    @staticmethod
    def from_json(fields: Message) -> "JoinRequest":
        group_id = number_of(fields.get("group_id"), LOWEST_GROUP_ID, MOST_REPLICAS - 1)
        sides = checked(fields.get("ranks"), dict)
        ranks = {side: [_rank_of(pair) for pair in checked(sides.get(side), list)] for side in SIDES}
        if len(ranks["trainer"]) > 1 or not any(ranks.values()) or (group_id == TRAINER_GROUP and ranks["engine"]):
            raise MalformedError("a request has ranks that no process can have")
        return JoinRequest(group_id, ranks, text_of(fields.get("host")), _options_of(fields), _config_of(fields))

    @property
    def first_rank(self) -> tuple[int, int]:
        """The process goes by this side (an index of SIDES) and rank. Processes are numbered in this order."""
        return min((index, rank) for index, side in enumerate(SIDES) for rank, _ in self.ranks[side])

    @property
    def name(self) -> str:
        return f"{SIDES[self.first_rank[0]]} rank {self.first_rank[1]}"


@dataclass(frozen=True)
class Membership:
    """The processes of a group. The first are the trainer's, with one rank each."""

    trainer_ranks: int
    engine_processes: list[int]  # Those that follow, each as the lowest engine rank in it.
    options: dict[str, Any]
    config: str | None
    is_one_host: bool

    @staticmethod
    def of(requests: Sequence[JoinRequest]) -> "Membership":
        return Membership(
            sum(len(request.ranks["trainer"]) for request in requests),
            [request.first_rank[1] for request in requests if not request.ranks["trainer"]],
            _shared_options(requests),
            next((request.config for request in requests if request.config), None),
            len({request.host for request in requests}) == 1,
        )

    @staticmethod
    def from_json(fields: Message) -> "Membership":
        trainer_ranks = number_of(fields.get("trainer_ranks"), 1, MOST_RANKS)
        engines = [number_of(rank, 0, MOST_RANKS - 1) for rank in checked(fields.get("engine_processes"), list)]
        is_one_host = checked(fields.get("is_one_host"), bool)
        return Membership(trainer_ranks, engines, _options_of(fields), _config_of(fields), is_one_host)

    @property
    def size(self) -> int:
        return self.trainer_ranks + len(self.engine_processes)

    @property
    def names(self) -> list[str]:
        trainers = [f"trainer rank {rank}" for rank in range(self.trainer_ranks)]
        return trainers + [f"engine rank {rank}" for rank in self.engine_processes]


@dataclass(frozen=True)
class JoinResult:
    request: JoinRequest  # This process's.
    process: int
    membership: Membership
    names: list[str]  # Of each process, for errors.
    wires: list[Wire]  # The server has one to each client.
    own_ip: str  # On the way to the others.


def check_ranks(requests: Sequence[JoinRequest]) -> None:
    for side in SIDES:
        pairs = [pair for request in requests for pair in request.ranks[side]]
        for rank, size in pairs:
            if size != pairs[0][1]:
                first, first_size = pairs[0]
                raise InputError(f"{side} rank {first} has a world_size of {first_size}, but rank {rank} has {size}")
        for rank, count in Counter(rank for rank, _ in pairs).items():
            if count > 1:
                hint = ", and each copy of the engine its own replica" if side == "engine" else ""
                raise InputError(f"{side} rank {rank} joined {count} times; give each process its own rank{hint}")


def missing_ranks(requests: Collection[JoinRequest], sides: Sequence[str]) -> str:
    """Returns a phrase such as "trainer rank 1 and engine ranks 0, 2", or "" if all have come."""
    phrases = []
    for side in sides:
        sizes = dict(pair for request in requests for pair in request.ranks[side])
        if not sizes:
            phrases.append(f"the {side}")
        elif (count := max(sizes.values()) - len(sizes)) > 0:
            first = itertools.islice((str(rank) for rank in itertools.count() if rank not in sizes), min(count, 8))
            more = f" (and {count - 8} more)" if count > 8 else ""
            phrases.append(f"{side} rank{'s' * (count > 1)} {', '.join(first)}{more}")
    return " and ".join(phrases)


def _rank_of(pair: object) -> tuple[int, int]:
    if len(numbers := checked(pair, list)) != 2:
        raise MalformedError("a request has a rank without a size")
    size = number_of(numbers[1], 1, MOST_RANKS)
    return number_of(numbers[0], 0, size - 1), size


def _options_of(fields: Message) -> dict[str, Any]:
    options: dict[str, Any] = checked(fields.get("options"), dict)
    if "timeout" not in options or not options.keys() <= {"timeout", *SHARED}:
        raise MalformedError("a message has the wrong options")
    try:
        Options(**options)
    except InputError as error:
        raise MalformedError(f"a message has a wrong option: {error}") from error
    return options


def _config_of(fields: Message) -> str | None:
    return None if fields.get("config") is None else text_of(fields["config"])


def _shared_options(requests: Sequence[JoinRequest]) -> dict[str, Any]:
    setters: dict[str, JoinRequest] = {}
    for request in requests:
        for key in request.options.keys() & SHARED:
            first = setters.setdefault(key, request)
            if (value := request.options[key]) != first.options[key]:
                earlier = f"{first.options[key]!r:.200} on {first.name}"
                raise InputError(f"the option {key} is {earlier}, but {value!r:.200} on {request.name}")
    # Only process 0 can tell who is silent, so no other may give up before it does.
    timeout = min(request.options["timeout"] for request in requests)
    return {key: request.options[key] for key, request in setters.items()} | {"timeout": timeout}
