"""Feeds damaged messages to each end of the rendezvous, over sockets of its own. A fault is any error but reshard's.

PYTHONPATH=adapters:tests/python python tests/python/rendezvous/fuzz_messages.py [--rounds N] [--seed N]
"""

import argparse
import copy
import json
import random
import socket
import threading
from collections import Counter
from contextlib import closing, suppress
from dataclasses import asdict
from unittest import mock

import reshard
from reshard._core import Session
from reshard._rendezvous import server as server_module
from reshard._rendezvous.address import Address
from reshard._rendezvous.client import RendezvousClient, next_message
from reshard._rendezvous.handshake import ClientHandshake, ServerHandshake
from reshard._rendezvous.messages import JoinRequest, Membership
from reshard._rendezvous.token import Token
from reshard._rendezvous.wire import MalformedError, Wire, parse
from reshard._transfer import commands
from reshard._transfer.membership import View
from reshard._transfer.negotiate import Traits, decode_union
from reshard._utils.deadline import Deadline
from toys import framed

TOKEN = Token(b"key")
OPTIONS = {"timeout": 5.0, "bucket_bytes": 128, "only": ["w"], "transport": "network"}
TRAINER = JoinRequest(0, {"trainer": [(0, 1)], "engine": []}, "here", {"timeout": 5.0}, None)
ENGINE = JoinRequest(0, {"trainer": [], "engine": [(0, 2), (1, 2)]}, "there", OPTIONS, "{}")
NUMBERS = [0, 1, 2, -1, -2, 4096, 1 << 20, 1 << 31, 1 << 64, 10**400, 0.5, 1e308, float("inf"), float("nan")]
ODDITIES = [*NUMBERS, None, True, "", "0", "\ud800", "é" * 40, [], [[]], [0], [[0, 1]], ["\ud800"], {}, {"0": {}}]


def places(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


def damaged(message, chance):
    """The JSON of `message`, with one to three values replaced, doubled or dropped, or else with bytes changed."""
    holder = [json.loads(json.dumps(message))]
    if chance.random() < 0.2:
        text = bytearray(json.dumps(holder[0]).encode())
        at = chance.randrange(len(text))
        text[at : at + chance.choice([0, 1, 1, 8])] = chance.choice(
            [chance.randbytes(1), b"", b"9" * 5000, b"[" * 5000]
        )
        return bytes(text)
    for _ in range(chance.choice([1, 1, 2, 3])):
        parent, key = chance.choice(list(places(holder)))
        way = chance.random() if parent is not holder else 1
        if way < 0.15:
            del parent[key]
        elif way < 0.25 and isinstance(parent, list):
            parent.append(copy.deepcopy(parent[key]))
        else:
            parent[key] = copy.deepcopy(chance.choice(ODDITIES))
    return json.dumps(holder[0]).encode()


def damaged_frame(message, chance):
    text = damaged(message, chance)
    length = len(text) if chance.random() < 0.95 else chance.choice([0, len(text) // 2, (1 << 32) - 1])
    return length.to_bytes(4, "little") + text


def outcome_of(action):
    try:
        action()
    except (reshard.Error, MalformedError):
        return "refused"
    return "accepted"


def use(joined):
    """As a link would go on."""
    options = reshard.Options(**joined.membership.options)
    descriptors = [wire.socket.detach() for wire in joined.wires]
    Session(joined.process, joined.names, descriptors, options.timeout).close("done")


def client_says(server, chance):
    """The server is real, and the client is played."""
    deadline = Deadline(30)
    server.forget_cancellations()
    with socket.create_connection((server.address.host, server.address.port)) as connection:
        wire = Wire(connection)
        handshake = ClientHandshake(TOKEN, server.address, server.address, next_message(wire, deadline))
        reply = handshake.reply()
        requests = (
            {"put": "a", "text": "b"},
            {"get": ["a", "c"]},
            {"cancel": 0, "reason": "d"},
            {"register": 1, "arrival": 2},
        )
        message = chance.choice([reply, *requests, *[asdict(ENGINE)] * 4])
        if message is not reply:
            wire.send(reply)
            handshake.check(next_message(wire, deadline))
        connection.settimeout(30)
        # The acceptor answers the last message only if it has kept the client after the damaged one.
        with suppress(ConnectionError):
            connection.sendall(damaged_frame(message, chance) + framed({"get": ["last"]}))
        try:
            while next_message(wire, deadline).get("missing") != "last":
                pass
        except ConnectionError:
            return "refused"
        server.waiting_replicas()
        return outcome_of(lambda: use(server.join(TRAINER, Deadline(0))))


def server_says(listener, chance):
    """The client is real, and the server is played."""
    membership = {"process": 1, "membership": asdict(Membership.of([TRAINER, ENGINE]))}
    last = chance.choice([membership, membership, membership, {"status": "none"}, {"failure": ["PeerError", "no"]}])
    turn = chance.choice([0, 1, 2, 2, 2, 2])

    def play():
        connection, deadline = listener.accept()[0], Deadline(30)
        handshake = ServerHandshake(TOKEN, "sender", Address(*connection.getsockname()))
        with connection, suppress(OSError):
            wire, message = Wire(connection), handshake.greeting()
            for step in range(turn):
                wire.send(message)
                heard = next_message(wire, deadline)
                message = handshake.answer(heard) if step == 0 else last
            connection.sendall(damaged_frame(message, chance))
        is_over.set()

    is_over = threading.Event()
    player = threading.Thread(target=play)
    player.start()
    client = RendezvousClient(Address(*listener.getsockname()), TOKEN)
    # Only a client whose handshake failed would dial again. Any other must have time to read the last message.
    deadline = Deadline(30)
    if turn != 2:
        deadline.has_time = lambda: not is_over.wait(0.001)
    outcome = outcome_of(lambda: use(client.join(ENGINE, deadline)))
    player.join()
    return outcome


def rank_says(chance):
    """What is gathered once a session is there."""
    view = vars(View([0], [0, 1], [1], [2], {3: "dead"}, {4: "left"}, "nonce")), lambda text: parse(text, View)
    traits = (
        list(Traits("101", "0", "0", {"a": "b"}, ["c"], 1, False, False, True, "")),
        lambda text: parse(text, Traits),
    )
    command = chance.choice([["JoinFanOut", -7, [0, 2]], ["RunUpdate", 3], ["Heartbeat"]]), commands.decode
    names = 101, lambda text: decode_union([text], "abcdefghi")
    message, read = chance.choice([view, traits, command, names])
    return outcome_of(lambda: read(damaged(message, chance).decode(errors="replace")))


def run(rounds, seed):
    """Counts the outcomes of each target."""
    chance, counts = random.Random(seed), Counter()
    with (
        closing(server_module.RendezvousServer(Address("127.0.0.1", 0), TOKEN)) as server,
        socket.create_server(("127.0.0.1", 0)) as listener,
        mock.patch.object(server_module, "STRAGGLER_SECONDS", 0),
    ):
        for _ in range(rounds):
            counts["client", client_says(server, chance)] += 1
            counts["server", server_says(listener, chance)] += 1
            counts["rank", rank_says(chance)] += 1
            assert server._acceptor._thread.is_alive()
    return counts


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=1)
    print(dict(sorted(run(**vars(parser.parse_args())).items())))
