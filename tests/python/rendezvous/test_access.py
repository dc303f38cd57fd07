"""Who may join, and what listens where."""

import json
import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import pytest

import reshard
from jobs import Job, run
from reshard._engines import WorkerConfig
from reshard._engines.worker import WorkerConnection
from reshard._rendezvous import acceptor, handshake, replies
from reshard._transfer import link, network
from toys import Columns, Rows, alone, failure_of, framed

TOKEN = "correct horse battery staple"
GREETING = {"reshard": handshake.PROTOCOL, "challenge": "0", "sender": "0"}


def dial(address):
    host, port = address.split(":")
    return socket.create_connection((host, int(port)), 20)


def update(sender, address, version=1, **settings):
    sink = Columns()
    with ThreadPoolExecutor(1) as engine:
        received = engine.submit(lambda: reshard.Receiver(sink, address, **settings).receive())
        sender.send(version)
        received.result()
    assert sink.holds(version)


@pytest.mark.parametrize(
    ("ours", "theirs", "phrase"),
    [
        (TOKEN, TOKEN + "s", "has another token than this process; set RESHARD_TOKEN"),
        (TOKEN, None, "has another token than the one in /"),
        (None, TOKEN, "has another token than this process; set RESHARD_TOKEN"),
    ],
)
def test_a_rank_with_another_token_is_refused_and_disturbs_nobody(ours, theirs, phrase, address):
    def both():
        sender = reshard.Sender(Rows(), address, options=reshard.Options(token=ours))
        with ThreadPoolExecutor(1) as other:
            receiver = other.submit(
                reshard.Receiver, Columns(), address, options=reshard.Options(token=theirs)
            ).result()
        assert failure_of(receiver.receive).startswith(f"InputError: the sender at {address} {phrase}")
        update(sender, address, options=reshard.Options(token=ours))

    alone(both)


def test_a_trainer_rank_needs_the_token_too(address):
    def trainer(rank):
        options = reshard.Options(token=TOKEN if rank == 0 else None, timeout=2)
        return failure_of(lambda: reshard.Sender(Rows(rank, 2), address, options=options).connect())

    ((first, second),) = run(Job(trainer, 2))
    assert "trainer rank 1 never joined" in first
    assert "a process at 127.0.0.1 was refused for its token, so perhaps set RESHARD_TOKEN" in first
    assert "has another token" in second


def test_the_token_comes_from_the_environment(address):
    def both():
        os.environ["RESHARD_TOKEN"] = ""
        assert "RESHARD_TOKEN is set, but empty" in failure_of(lambda: reshard.Sender(Rows(), address))
        os.environ["RESHARD_TOKEN"] = TOKEN
        sender = reshard.Sender(Rows(), address)
        del os.environ["RESHARD_TOKEN"]
        update(sender, address, options=reshard.Options(token=TOKEN))

    alone(both)


def test_the_token_is_not_shown():
    assert TOKEN not in repr(reshard.Options(token=TOKEN))
    assert TOKEN not in failure_of(lambda: reshard.Options(token=TOKEN.encode()))


def test_the_token_is_not_sent_and_a_recorded_answer_is_of_no_use(address):
    def both():
        said = {"server": bytearray(), "client": bytearray()}

        def copy(source, target, record):
            with suppress(OSError):
                while chunk := source.recv(1 << 16):
                    record += chunk
                    target.sendall(chunk)

        def relay(listener):
            client, server = listener.accept()[0], dial(address)
            threading.Thread(target=copy, args=(server, client, said["server"]), daemon=True).start()
            copy(client, server, said["client"])

        options = reshard.Options(token=TOKEN)
        sender = reshard.Sender(Rows(), address, options=options)
        listener = socket.create_server(("127.0.0.1", 0))
        threading.Thread(target=relay, args=(listener,), daemon=True).start()
        update(sender, f"127.0.0.1:{listener.getsockname()[1]}", options=options)
        assert all(b"challenge" in record and TOKEN.encode() not in record for record in said.values())

        again = dial(address)
        again.sendall(said["client"][: 4 + int.from_bytes(said["client"][:4], "little")])
        assert again.makefile("rb").read().endswith(framed({"proof": ""}))

    alone(both)


@pytest.mark.parametrize(
    ("words", "phrase"),
    [
        (framed({"reshard": 99}), f"speaks protocol 99, and this process {handshake.PROTOCOL}"),
        (b"SSH-2.0-OpenSSH\r\n", "is taken by something other than a reshard sender"),
        (framed(GREETING) + framed({"proof": "0" * 64}), "another token"),
    ],
    ids=["release", "program", "token"],
)
def test_a_receiver_tells_nothing_to_what_is_not_its_sender(words, phrase):
    def engine():
        listener = socket.create_server(("127.0.0.1", 0))
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        receiver = reshard.Receiver(Columns(), address, options=reshard.Options(token=TOKEN))
        with ThreadPoolExecutor(1) as pool:
            failure = pool.submit(failure_of, receiver.receive)
            client = listener.accept()[0]
            client.sendall(words)
            assert failure.result().startswith("InputError")
            assert phrase in failure.result()
            with suppress(ConnectionResetError):
                assert b"ranks" not in client.makefile("rb").read()

    alone(engine)


def test_peers_without_the_token_change_nothing(address):
    def both():
        sender = reshard.Sender(Rows(), address)
        request = {"group_id": 0, "ranks": {"trainer": [], "engine": [[0, 1]]}, "host": "", "options": {"timeout": 1}}
        greetings = [b"GET / HTTP/1.1\r\n\r\n", framed([]), framed({}), framed(request), (2000).to_bytes(4, "little")]
        for words in greetings:
            peer = dial(address)
            peer.sendall(words)
            with suppress(ConnectionResetError):
                assert list(json.loads(peer.makefile("rb").read()[4:])) == list(GREETING)
        silent = [dial(address) for _ in range(acceptor.MOST_UNAUTHENTICATED + 1)]
        assert silent[0].makefile("rb").read()  # It ends, as the first has been put out.
        update(sender, address)

    alone(both)


def test_the_reply_store_takes_the_token_and_gives_each_text_once(address):
    def both():
        _sender = reshard.Sender(Rows(), address, options=reshard.Options(token=TOKEN))
        assert "another token" in failure_of(lambda: replies.put(address, None, "a", "forged", 5))
        replies.put(address, TOKEN, "a", "first", 5)
        assert "another token" in failure_of(lambda: replies.get(address, None, ["a"], 5))
        threading.Timer(0.1, replies.put, (address, TOKEN, "b", "x" * (4 << 20), 5)).start()
        assert replies.get(address, TOKEN, ["a", "b"], 20) == ["first", "x" * (4 << 20)]
        assert "nothing was left" in failure_of(lambda: replies.get(address, TOKEN, ["a"], 1))

    alone(both)


def listening():
    """The addresses of this process's TCP sockets that listen, as the kernel spells them."""
    own = set()
    for descriptor in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            own.add(str(descriptor.readlink()))
    tables = [table for name in ("tcp", "tcp6") if (table := Path("/proc/net", name)).exists()]
    rows = [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
    return [row[1] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in own]


@pytest.mark.parametrize(("transport", "ports"), [("shared_memory", 0), ("network", 1)])
def test_on_one_host_only_loopback_listens_for_buckets_and_only_while_connecting(transport, ports, monkeypatch):
    def both():
        os.environ["GLOO_SOCKET_IFNAME"] = "another"
        seen = set()
        opening = network.sockets.listen
        options = reshard.Options(transport=transport)
        with reshard.Sender(Rows(), "127.0.0.2:0", options=options) as sender, ThreadPoolExecutor(1) as engine:
            (rendezvous,) = listening()
            assert rendezvous.startswith("0200007F:")
            monkeypatch.setattr(network.sockets, "listen", lambda at: (opening(at), seen.update(listening()))[0])
            receiver = engine.submit(reshard.Receiver, Columns(), sender.address).result()
            engine.submit(receiver.receive)
            sender.send(1)
            assert [address.split(":")[0] for address in seen - {rendezvous}] == ["0100007F"] * ports
            assert listening() == [rendezvous]
        assert not listening()

    alone(both)


def test_peers_without_the_token_at_the_port_for_buckets_get_none(address, monkeypatch):
    def both():
        peers = []

        class Watched(acceptor.Acceptor):
            def __init__(self, place, *arguments, **named):
                super().__init__(place, *arguments, **named)
                request = {
                    "group_id": 0,
                    "ranks": {"trainer": [], "engine": [[1, 2]]},
                    "host": "",
                    "options": {"timeout": 1},
                }
                reply = {"reshard": handshake.PROTOCOL, "challenge": "0" * 64, "dialled": "", "proof": "0" * 64}
                claims = framed(request), framed(reply) + framed(request), b"GET / HTTP/1.1"
                for words in *claims, *[b""] * (acceptor.MOST_UNAUTHENTICATED + 2):
                    peers.append(dial(f"{place.host}:{self.port}"))
                    peers[-1].sendall(words)

        monkeypatch.setattr(network, "Acceptor", Watched)
        update(reshard.Sender(Rows(), address, options=reshard.Options(transport="network")), address)
        assert peers
        for peer in peers:
            with suppress(ConnectionResetError):
                heard = peer.makefile("rb").read()
                assert heard[4 + int.from_bytes(heard[:4], "little") :] in (b"", framed({"proof": ""}))

    alone(both)


@pytest.mark.parametrize("interface", ["lo,another", "another"])
def test_between_hosts_the_interface_can_be_chosen(interface, address):
    def trainer(rank):
        os.environ["GLOO_SOCKET_IFNAME"] = interface
        send = partial(reshard.Sender(Rows(), address, options=reshard.Options(transport="network")).send, 1)
        return failure_of(send) if interface == "another" else send().version

    def engine(rank):
        link.host_identity = lambda: "elsewhere"
        receive = reshard.Receiver(Columns(), address).receive
        return failure_of(receive) if interface == "another" else receive().version

    refusal = 'InputError: trainer rank 0: this host has no network interface "another" with an IP address'
    assert run(Job(trainer), Job(engine)) == [[refusal if interface == "another" else 1]] * 2


def test_an_engines_own_token_wins_over_a_callers(address):
    def both():
        _sender = reshard.Sender(Rows(), address, options=reshard.Options(token="the caller's"))
        os.environ["RESHARD_TOKEN"] = TOKEN
        with ThreadPoolExecutor(1) as engine:
            config = WorkerConfig(address, token="the caller's")
            connection = engine.submit(WorkerConnection, Columns(), config, 0, 1, staged=False).result()
        assert "has another token" in failure_of(connection.receiver.receive)

    alone(both)
