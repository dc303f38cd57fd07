"""What a process says of itself to join a group, and what follows from the requests of all."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

from reshard._errors import InputError
from reshard._options import SHARED, Options
from reshard._rendezvous.wire import MalformedError, Wire
from reshard._utils.arguments import MOST_RANKS, MOST_REPLICAS

SIDES = ("trainer", "engine")
TRAINER_GROUP = -1  # The id of the trainer's ranks alone. Those above are the replicas' numbers.
LOWEST_GROUP_ID = -(1 << 62)  # Those below the trainer's are for fan-out, and each is used once.
STATUS_SECONDS = 0.5  # How often the server repeats whom it waits for, so that a client can tell if it has frozen.


ReplicaNumber = Annotated[int, 0, MOST_REPLICAS - 1]
RankNumber = Annotated[int, 0, MOST_RANKS - 1]
RankCount = Annotated[int, 1, MOST_RANKS]


class Rank(NamedTuple):
    number: RankNumber
    world_size: RankCount  # As this rank was told it.


@dataclass(frozen=True)
class JoinRequest:
    group_id: Annotated[int, LOWEST_GROUP_ID, MOST_REPLICAS - 1]
    ranks: dict[str, list[Rank]]  # For each side, those in this process.
    host: str  # Equal for processes that can share memory.
    options: dict[str, Any]  # The timeout, and the shared ones that are not at their defaults.
    config: str | None  # The engine's.

    def check(self) -> None:
        """For one that a peer has sent."""
        ranks, is_trainers = self.ranks, self.group_id == TRAINER_GROUP
        if ranks.keys() != set(SIDES) or any(rank >= size for side in SIDES for rank, size in ranks[side]):
            raise MalformedError("a request has ranks that no side has")
        if len(ranks["trainer"]) > 1 or not any(ranks.values()) or (is_trainers and ranks["engine"]):
            raise MalformedError("a request has ranks that no process can have")
        _check_options(self.options)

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

    trainer_ranks: RankCount
    engine_processes: list[RankNumber]  # Those that follow, each as the lowest engine rank in it.
    options: dict[str, Any]
    config: str | None
    is_one_host: bool

    def __post_init__(self) -> None:
        _check_options(self.options)

    @staticmethod
    def of(requests: Sequence[JoinRequest]) -> "Membership":
        return Membership(
            sum(len(request.ranks["trainer"]) for request in requests),
            [request.first_rank[1] for request in requests if not request.ranks["trainer"]],
            _shared_options(requests),
            next((request.config for request in requests if request.config), None),
            len({request.host for request in requests}) == 1,
        )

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


def _check_options(options: dict[str, Any]) -> None:
    if "timeout" not in options or not options.keys() <= {"timeout", *SHARED}:
        raise MalformedError("a message has the wrong options")
    try:
        Options(**options)
    except InputError as error:
        raise MalformedError(f"a message has a wrong option: {error}") from error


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
