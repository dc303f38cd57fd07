"""What a report says of the other ranks, and a receiver of its version."""

import logging
import re
import time
from unittest import mock

import pytest

import reshard
from jobs import Job, run
from toys import Columns, Rows, alone, failure_of, module, weights


@pytest.mark.parametrize(
    ("slow", "name"), [("trainer", "trainer rank 1"), ("receive", "engine rank 1"), ("commit", "engine rank 1")]
)
def test_the_slowest_rank_is_named(slow, name, address):
    def delay_at(rank, at):
        time.sleep(1.5 if (rank, at) == (1, slow) else 0)

    def trainer(rank):
        sender = reshard.Sender(Rows(rank, 2), address)
        sender.connect()
        delay_at(rank, "trainer")
        return sender.send(3)

    def engine(rank):
        sink = Columns(rank, 2)
        sink.commit = lambda version: delay_at(rank, "commit")
        receiver = reshard.Receiver(sink, address, rank=rank, world_size=2)
        receiver.connect()
        delay_at(rank, "receive")
        return receiver.receive()

    trainers, engines = run(Job(trainer, 2), Job(engine, 2, distributed=False))
    # The engine has not begun while it waits for a trainer that is late.
    for report in trainers if slow == "trainer" else trainers + engines:
        assert report.slowest == name
        metrics = report.metrics()
        assert (metrics["reshard/slowest_rank"], metrics["reshard/slowest_is_engine"]) == (1, slow != "trainer")
        assert metrics["reshard/slowest_replica"] == (-1 if slow == "trainer" else 0)
        assert (metrics["reshard/version"], metrics["reshard/lag_seconds"]) == (3, report.lag)
        assert all(type(value) in (int, float) for value in metrics.values())
    assert len({report.pause for report in trainers + engines}) == 1
    assert trainers[0].pause > 0


@pytest.mark.parametrize(("transport", "name"), [("automatic", "shared memory"), ("network", "network")])
def test_rank_0_logs_the_connection_once_and_each_update(transport, name, address, caplog):
    caplog.set_level(logging.INFO, "reshard")

    def trainer(rank):
        sender = reshard.Sender(Rows(rank, 2), address, options=reshard.Options(transport=transport))
        sender.connect()
        sender.send(1)
        report = sender.send(2, blocking=False).result()
        return report, [(record.levelname, record.getMessage()) for record in caplog.records]

    def engine(rank):
        sink = Columns(rank, 3)
        sink.fallback_reasons = lambda: {"a": "it is odd", "b": "it is odd"}
        receiver = reshard.Receiver(sink, address, rank=rank, world_size=3)
        receiver.receive(), receiver.receive()
        return caplog.messages

    ((report, lines), (_, others)), engines = run(Job(trainer, 2), Job(engine, 3, distributed=False))
    assert not others and not any(engines)
    assert lines[:2] == [
        ("INFO", f"Connected 2 trainer ranks to replica 0 (3 ranks), by {name}; 2 tensors sent whole"),
        ("WARNING", "a and 1 more sent whole: it is odd"),
    ]
    assert [re.match(r"Updated to version (\d) in ", line)[1] for _, line in lines[2:]] == ["1", "2"]
    assert lines[3][1].endswith(f"digest {report.digest}") and report.transports == (name,)


def test_a_staged_engine_has_no_pause_in_the_trainers_report(address):
    def engine(rank):
        reshard.Receiver(Columns(), address, staged=True).receive()

    ((report,), _) = run(Job(lambda rank: reshard.Sender(Rows(), address).send(1)), Job(engine, distributed=False))
    assert report.pause == 0


def test_a_failure_while_staging_does_not_stand_in_the_way_of_a_partial_update(address):
    def both():
        trainer, engine = module(a=weights(1), b=weights(2)), module(a=weights(3), b=weights(4))
        receiver = reshard.Receiver(engine, address, staged=True)
        with reshard.Sender(trainer, address) as sender:
            with mock.patch.object(receiver._staged, "commit", side_effect=OSError("no")):
                assert "OSError: no" in failure_of(lambda: sender.send(1))
            failure_of(receiver.receive)
        with reshard.Sender(trainer, address, options=reshard.Options(only=["b"])) as sender:
            sender.send(2)
            receiver.receive()
        receiver.swap()
        assert (engine.a.equal(weights(3)), engine.b.equal(weights(2))) == (True, True)

    alone(both)


def test_an_engine_has_no_version_while_it_is_written_or_has_no_weights(address):
    def both():
        source, sink = Rows(), Columns()
        sender, receiver = reshard.Sender(source, address), reshard.Receiver(sink, address)
        sender.send(1)
        seen = []
        source.release = lambda: seen.append(receiver.version)
        sender.send(2)
        assert (seen, receiver.version) == ([None], 2)
        sink.has_weights = lambda: False
        assert receiver.version is None

    alone(both)


def test_an_audit_takes_the_version_from_a_damaged_rank_in_the_same_process(address):
    def both():
        engines = [module(w=weights(0)), module(w=weights(0))]
        sender = reshard.Sender(module(w=weights(1)), address)
        receivers = [reshard.Receiver(engine, address, rank=rank, world_size=2) for rank, engine in enumerate(engines)]
        sender.send(1)
        engines[1].w[0, 0] += 1
        assert failure_of(receivers[0].audit).startswith("SystemError")
        assert receivers[1].version is None

    alone(both)
