"""If an update fails, every rank gets an exception that names the cause."""

import os
import signal
import time
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from torch.distributed.fsdp import fully_shard

import reshard
from failing import BRIEF, assert_all, failing_engine, failing_trainer
from jobs import Job, run
from toys import Columns, Rows, failure_of


@pytest.mark.parametrize(
    ("side", "method", "aftermath"),
    [("source", "acquire", "untouched"), ("sink", "begin", "untouched"), ("sink", "commit", "incomplete")],
)
def test_an_exception_reaches_every_rank_and_the_update_can_be_repeated(side, method, aftermath, address):
    def fail_once(endpoint, is_faulty, update):
        update(1)
        fault = mock.patch.object(endpoint, method, side_effect=KeyError("lost")) if is_faulty else nullcontext()
        with fault, pytest.raises(reshard.SystemError, match=r"rank 1: .*KeyError: 'lost'") as caught:
            update(2)
        assert isinstance(caught.value.__cause__, KeyError) == is_faulty

    def trainer(rank):
        source = Rows(rank, 2)
        sender = reshard.Sender(source, address)
        fail_once(source, side == "source" and rank == 1, sender.send)
        assert sender.send(3).connect == 0
        assert source.calls[1::2] == ["release"] * (len(source.calls) // 2)

    def engine(rank):
        sink = Columns(rank, 2)
        receiver = reshard.Receiver(sink, address, rank=rank, world_size=2)
        fail_once(sink, side == "sink" and rank == 1, lambda version: receiver.receive())
        if rank == 0:
            assert sink.calls[-1] == f"abort {aftermath}"
        assert receiver.version == (1 if aftermath == "untouched" else None)
        assert sink.holds(1 if aftermath == "untouched" else 2)
        receiver.receive()
        assert sink.holds(3)

    run(Job(trainer, 2), Job(engine, 2, distributed=False))


def test_trainer_ranks_disagree_on_the_version(address):
    trainer = Job(lambda rank: failure_of(lambda: reshard.Sender(Rows(rank, 2), address).send(rank)), 2)
    assert_all(run(trainer, failing_engine(address, 1)), "InputError", 'trainer rank 1 has "version 1"')


@pytest.mark.parametrize("transport", ["shared_memory", "network"])
def test_a_rank_dies_in_mid_stream_and_a_new_engine_takes_over(transport, address):
    options = reshard.Options(transport=transport, bucket_bytes=64, group_bytes=1)

    def model():
        return torch.nn.Sequential(*(torch.nn.Linear(16, 16) for _ in range(8)))

    def trainer(rank):
        sender = reshard.Sender(fully_shard(model()), address, options=options)
        failure = failure_of(lambda: sender.send(1))
        assert sender.send(2).connect > 0
        return failure

    def engine(rank):
        receiver = reshard.TensorReceiver(address, rank=rank, world_size=2)

        def take():
            for _ in receiver.receive():
                if rank == 1:
                    os.kill(os.getpid(), signal.SIGKILL)

        failure = failure_of(take)
        assert receiver.version is None
        assert sum(map(len, reshard.TensorReceiver(address).receive())) == 16
        return failure

    trainers, engines = run(Job(trainer, 2), Job(engine, 2, distributed=False), seconds=60)
    assert engines[1] is None
    assert_all([trainers, engines[:1]], "PeerError", "engine rank 1")


def test_a_frozen_rank_is_named_at_the_deadline(address):
    def engine(rank):
        sink = Columns(rank, 2)
        receiver = reshard.Receiver(sink, address, rank=rank, world_size=2, options=reshard.Options(timeout=20))
        receiver.connect()
        if rank == 1:
            time.sleep(4)
        failure = failure_of(receiver.receive)
        assert sink.is_untouched()
        return failure

    jobs = run(failing_trainer(address, options=BRIEF), Job(engine, 2, distributed=False))
    assert_all(jobs, "PeerError", "no answer from engine rank 1 within 2 s")


def test_an_engine_that_began_to_wait_first_learns_which_trainer_rank_is_late(address):
    options = reshard.Options(timeout=4)

    def trainer(rank):
        sender = reshard.Sender(Rows(rank, 2), address, options=options)
        sender.connect()
        time.sleep(7 if rank == 1 else 0.5)
        return failure_of(lambda: sender.send(1))

    jobs = run(Job(trainer, 2), failing_engine(address, 1, options=options))
    assert_all(jobs, "PeerError", "no answer from trainer rank 1 within 4 s")


def test_an_engine_can_wait_again_and_hears_of_the_close(address, tmp_path):
    def trainer(rank):
        with reshard.Sender(Rows(), address) as sender:
            sender.connect()
            while not (tmp_path / "waited").exists():
                time.sleep(0.01)
            sender.send(1)

    def engine(rank):
        receiver = reshard.Receiver(Columns(), address, options=BRIEF)
        assert "began no update within 2 s" in failure_of(receiver.receive)
        (tmp_path / "waited").touch()
        assert receiver.receive().connect == 0
        assert failure_of(receiver.receive) == "PeerError: trainer rank 0 has closed the connection"
        assert receiver.version == 1

    run(Job(trainer), Job(engine))


def test_a_failing_replica_does_not_stop_the_other(address):
    def both(rank):
        sinks = [Columns(), Columns()]
        sinks[0].commit = mock.Mock(side_effect=reshard.InputError("no"))
        sender = reshard.Sender(Rows(), address, replicas=2)
        receivers = [reshard.Receiver(sink, address, replica=replica) for replica, sink in enumerate(sinks)]
        assert failure_of(lambda: sender.send(1)) == "InputError: replica 0: target rank 0: no"
        assert failure_of(receivers[0].receive) == "InputError: target rank 0: no"
        assert receivers[1].receive().version == 1
        assert sinks[1].holds(1)

    run(Job(both, distributed=False))
