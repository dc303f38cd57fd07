"""What trainer rank 0 tells the ranks of a replica, which have no other way to know what comes next."""

import json
from typing import NamedTuple

from reshard._rendezvous.messages import LOWEST_GROUP_ID, TRAINER_GROUP
from reshard._rendezvous.wire import MalformedError, checked, number_of, parse
from reshard._utils.arguments import MOST_REPLICAS


class Heartbeat(NamedTuple):
    """The update is under way, and has yet to get to this replica. The wait for the next command begins anew."""


class Connect(NamedTuple):
    """Make a connection for this replica alone."""


class JoinFanOut(NamedTuple):
    """Make a connection that these replicas share."""

    group_id: int
    replicas: list[int]


class RunUpdate(NamedTuple):
    """Receive an update, by the connection that was made last."""

    version: int


class HealthCheck(NamedTuple):
    """The shared connection has failed. Each process is to show that it is there, and raise any fault of its own."""


Command = Heartbeat | Connect | JoinFanOut | RunUpdate | HealthCheck


def encode(command: Command) -> str:
    return json.dumps([type(command).__name__, *command])


def decode(text: str) -> Command:
    match parse(text, list):
        case ["Heartbeat"]:
            return Heartbeat()
        case ["Connect"]:
            return Connect()
        case ["JoinFanOut", group_id, replicas]:
            numbers = sorted(set(map(replica_of, checked(replicas, list))))
            return JoinFanOut(number_of(group_id, LOWEST_GROUP_ID, TRAINER_GROUP - 1), numbers)
        case ["RunUpdate", version]:
            return RunUpdate(number_of(version, -(1 << 63), (1 << 63) - 1))
        case ["HealthCheck"]:
            return HealthCheck()
    raise MalformedError("trainer rank 0 has sent no known command")


def replica_of(value: object) -> int:
    return number_of(value, 0, MOST_REPLICAS - 1)
