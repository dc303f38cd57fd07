"""If the two sides cannot connect, every rank gets an exception that names the cause."""

import os
import signal
import socket
import time
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import reshard
from failing import BRIEF, assert_all, failing_engine, failing_trainer
from jobs import Job, assert_same_bits, run
from models import build, held, shard
from reshard._rendezvous.acceptor import Acceptor
from toys import Columns, Rows, failure_of


def with_a_value_head():
    model = build("llama", 1)
    model.value_head = torch.nn.Linear(4, 1, bias=False)
    return model


@pytest.mark.parametrize(
    ("make", "phrase"),
    [(with_a_value_head, "missing from the source: value_head.weight"), (lambda: build("gemma"), "in the source, but")],
    ids=["names", "shapes"],
)
def test_different_models(make, phrase, address):
    def engine(rank):
        model = make()
        before = held(model)
        receiver = reshard.Receiver(model, address, rank=rank, world_size=2)
        failure = failure_of(receiver.receive)
        assert_same_bits(held(model), before)
        assert receiver.version is None
        return failure

    trainer = failing_trainer(address, source=lambda *_: shard(build("llama")))
    assert_all(run(trainer, Job(engine, 2)), "InputError", phrase)


def test_an_engine_rank_never_joins(address):
    jobs = failing_trainer(address, options=BRIEF), failing_engine(address, 2, 3, options=BRIEF)
    assert_all(run(*jobs), "PeerError", "engine rank 2 never joined")


def test_a_trainer_rank_never_joins(address):
    def trainer(rank):
        sender = reshard.Sender(Rows(0, 2), address, rank=0, world_size=2, options=reshard.Options(timeout=4))
        return failure_of(sender.connect)

    # The engine gives up first, and must still know why.
    jobs = Job(trainer), failing_engine(address, 2, options=BRIEF)
    assert_all(run(*jobs), "PeerError", "trainer rank 1 never joined")


def test_rank_0_is_named_if_it_freezes_while_it_waits_for_another(address, tmp_path):
    def trainer(rank):
        def send_status(acceptor, group_ids, status, original=Acceptor.send_status):
            original(acceptor, group_ids, status)
            if acceptor.waiting_in(0):
                (tmp_path / str(os.getpid())).touch()
                signal.raise_signal(signal.SIGSTOP)

        Acceptor.send_status = send_status
        reshard.Sender(Rows(0, 2), address, rank=0, world_size=2).connect()

    def engine(rank):
        failure = failure_of(reshard.Receiver(Columns(), address, options=reshard.Options(timeout=4)).receive)
        os.kill(int(next(tmp_path.iterdir()).name), signal.SIGKILL)
        return failure

    _, engines = run(Job(trainer), Job(engine, distributed=False), seconds=30)
    assert_all([engines], "PeerError", "trainer rank 0 has fallen silent")


def test_there_is_no_trainer_or_no_engine(address):
    assert_all(run(failing_engine(address, 1, options=BRIEF)), "PeerError", f"nothing listens at {address}")
    assert_all(run(failing_trainer(address, options=BRIEF)), "PeerError", "the engine never joined")


@pytest.mark.parametrize("occupant", ["socket", "store"])
def test_the_address_is_taken(occupant, address, tmp_path):
    host, port = address.split(":")
    taken = tmp_path / "taken"

    def occupy(rank):
        listener = socket.create_server((host, int(port)))
        if occupant == "store":
            _store = dist.TCPStore(host, int(port), None, True, timedelta(minutes=1), False, False, listener.fileno())
        taken.touch()
        while len(list(tmp_path.iterdir())) < 5:
            time.sleep(0.05)

    def later(job):
        def function(rank):
            while not taken.exists():
                time.sleep(0.01)
            failure = job.function(rank)
            (tmp_path / str(os.getpid())).touch()
            return failure

        return Job(function, job.ranks, job.distributed)

    jobs = Job(occupy), later(failing_trainer(address)), later(failing_engine(address, 2, options=BRIEF))
    _, trainers, engines = run(*jobs)
    assert_all([trainers], "InputError", f"the address {address} is taken")
    # It cannot be told from a trainer that is frozen.
    assert_all([engines], "PeerError", f"does not answer at {address}, or something else has taken that address")


@pytest.mark.parametrize(
    ("engine", "phrase"),
    [
        ({"ranks": 2, "world_size": 3, "rank": 0}, "engine rank 0 joined 2 times"),
        ({"ranks": 1, "options": reshard.Options(bucket_bytes=128)}, "bucket_bytes is 256 on trainer rank 0, but 128"),
    ],
)
def test_ranks_with_clashing_arguments(engine, phrase, address):
    trainer = failing_trainer(address, 1, options=reshard.Options(bucket_bytes=256))
    assert_all(run(trainer, failing_engine(address, **engine)), "InputError", phrase)


def test_close_frees_the_address_even_while_an_exception_is_kept(address):
    def trainer(rank):
        kept = []
        for _ in range(2):
            source = mock.Mock(reshard.Source, describe=mock.Mock(side_effect=reshard.InputError("no")))
            sender = reshard.Sender(source, address)
            with (
                sender,
                reshard.Receiver(Columns(), address),
                pytest.raises(reshard.InputError, match=r"^no$") as caught,
            ):
                sender.connect()
            kept.append(caught.value)

    run(Job(trainer))


@pytest.mark.parametrize(
    ("make", "phrase"),
    [
        (lambda: reshard.Sender(Rows(), "localhost"), 'must be "host:port"'),
        (lambda: reshard.Sender(Rows(), "tcp://localhost:1"), 'must be "host:port"'),
        (lambda: reshard.Sender(Rows(), "localhost:70000"), 'must be "host:port"'),
        (lambda: reshard.Sender({}, "localhost:0"), "not a dict"),
        (lambda: reshard.Sender(Rows(), "localhost:0", rank=1), "both rank and world_size"),
        (lambda: reshard.Sender(Rows(), "localhost:0", replicas=0), "replicas must be a whole number"),
        (lambda: reshard.Sender(Rows(), "localhost:0").send(1.5), "version must be a whole number"),
        (lambda: reshard.Receiver(Columns(), "localhost:1", rank=2, world_size=2), "from 0 to 1, not 2"),
        (lambda: reshard.Receiver(Columns(), "localhost:0"), "has no port"),
        (lambda: reshard.Receiver(Rows(), "localhost:1"), "not a Rows"),
        (lambda: reshard.TensorReceiver("localhost:1", dtype=torch.int8), "not torch.int8"),
        (lambda: reshard.Options(timeout=float("nan")), "not nan"),
        (lambda: reshard.Options(transport="mpi"), "not 'mpi'"),
        (lambda: reshard.Options(only="w"), "not 'w'"),
        (lambda: reshard.Options(bucket_bytes=1), "from 64"),
    ],
)
def test_bad_arguments(make, phrase):
    assert_all(run(Job(lambda rank: failure_of(make), distributed=False)), "InputError", phrase)
