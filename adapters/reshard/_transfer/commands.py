"""What trainer rank 0 tells the ranks of a replica, which have no other way to know what comes next."""

import json
from typing import NamedTuple

from reshard._rendezvous.messages import LOWEST_GROUP_ID, TRAINER_GROUP
from reshard._rendezvous.wire import MalformedError, checked, number_of, parse
from reshard._utils.arguments import MOST_REPLICAS


class Heartbeat(NamedTuple):
    """The update is under way, and has yet to get to this replica. The wait for the next order begins anew."""


class Connect(NamedTuple):
    """Make a connection for this replica alone."""


class JoinFanOut(NamedTuple):
    """Make one with other replicas, at a meeting in `room`."""

    room: int
    replicas: list[int]


class RunUpdate(NamedTuple):
    """By the connection that was made last."""

    version: int


class HealthCheck(NamedTuple):
    """The shared connection has failed. Each process is to show that it is there, and raise any fault of its own."""


Command = Heartbeat | Connect | JoinFanOut | RunUpdate | HealthCheck


def encode(order: Command) -> str:
    return json.dumps([type(order).__name__, *order])


def decode(text: str) -> Command:
    match parse(text, list):
        case ["Heartbeat"]:
            return Heartbeat()
        case ["Connect"]:
            return Connect()
        case ["JoinFanOut", room, replicas]:
            numbers = [number_of(replica, 0, MOST_REPLICAS - 1) for replica in checked(replicas, list)]
            return JoinFanOut(number_of(room, LOWEST_GROUP_ID, TRAINER_GROUP - 1), sorted(set(numbers)))
        case ["RunUpdate", version]:
            return RunUpdate(number_of(version, -(1 << 63), (1 << 63) - 1))
        case ["HealthCheck"]:
            return HealthCheck()
    raise MalformedError("trainer rank 0 spoke out of turn")
