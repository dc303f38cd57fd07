"""What trainer rank 0 tells the ranks of a replica, which have no other way to know what comes next."""

import json
from typing import Annotated, NamedTuple, get_args

from reshard._rendezvous.messages import LOWEST_GROUP_ID, TRAINER_GROUP, ReplicaNumber
from reshard._rendezvous.wire import MalformedError, checked, parse


class Heartbeat(NamedTuple):
    """The update is under way, and has yet to get to this replica. The wait for the next command begins anew."""


class Connect(NamedTuple):
    """Make a connection for this replica alone."""


class JoinFanOut(NamedTuple):
    """Make a connection that these replicas share."""

    group_id: Annotated[int, LOWEST_GROUP_ID, TRAINER_GROUP - 1]
    replicas: list[ReplicaNumber]


class RunUpdate(NamedTuple):
    """Receive an update, by the connection that was made last."""

    version: Annotated[int, -(1 << 63), (1 << 63) - 1]


class HealthCheck(NamedTuple):
    """The shared connection has failed. Each process is to show that it is there, and raise any fault of its own."""


Command = Heartbeat | Connect | JoinFanOut | RunUpdate | HealthCheck


def encode(command: Command) -> str:
    return json.dumps([type(command).__name__, *command])


def decode(text: str) -> Command:
    message = parse(text, list)
    kinds: tuple[type[Command], ...] = get_args(Command)
    for kind in kinds:
        if message[:1] == [kind.__name__]:
            return checked(message[1:], kind)
    raise MalformedError("trainer rank 0 has sent no known command")
