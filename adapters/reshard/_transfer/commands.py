"""What trainer rank 0 tells the ranks of a replica, which have no other way to know what comes next."""

import json
from typing import NamedTuple

from reshard._utils.arguments import MOST_REPLICAS
from reshard._rendezvous.messages import CREW, LOWEST_ROOM
from reshard._rendezvous.wire import MalformedError, checked, number_of, parse


class Hold(NamedTuple):
    """The update is under way, and has yet to get to this replica. The wait for the next order begins anew."""


class Plan(NamedTuple):
    """Make a connection for this replica alone."""


class Board(NamedTuple):
    """Make one with other replicas, at a meeting in `room`."""

    room: int
    replicas: list[int]


class Update(NamedTuple):
    """By the connection that was made last."""

    version: int


class Debrief(NamedTuple):
    """The shared connection has failed. Each process is to show that it is there, and raise any fault of its own."""


Order = Hold | Plan | Board | Update | Debrief


def encode(order: Order) -> str:
    return json.dumps([type(order).__name__, *order])


def decode(text: str) -> Order:
    match parse(text, list):
        case ["Hold"]:
            return Hold()
        case ["Plan"]:
            return Plan()
        case ["Board", room, replicas]:
            numbers = [number_of(replica, 0, MOST_REPLICAS - 1) for replica in checked(replicas, list)]
            return Board(number_of(room, LOWEST_ROOM, CREW - 1), sorted(set(numbers)))
        case ["Update", version]:
            return Update(number_of(version, -(1 << 63), (1 << 63) - 1))
        case ["Debrief"]:
            return Debrief()
    raise MalformedError("trainer rank 0 spoke out of turn")
