"""Replicas that join, leave and die, and trainers that are replaced."""

import logging
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

import reshard
from jobs import Job, end_the_interpreter, run
from reshard._rendezvous import sockets
from reshard._rendezvous.address import Address
from toys import Columns, Rows, alone, failure_of, until

BRIEF = reshard.Options(timeout=3)


def engine_of(address, replica, versions, before=lambda: None, after=lambda rank, receiver: receiver.close()):
    def engine(rank):
        sink = Columns(rank, 2)
        receiver = reshard.Receiver(sink, address, rank=rank, world_size=2, replica=replica)
        before()
        for version in versions:
            report = receiver.receive()
            assert (report.version, report.replicas) == (version, (replica,))
            assert sink.holds(version)
        return after(rank, receiver)

    return Job(engine, 2, distributed=False)


def await_at_the_door(sender, rank, replica):
    if rank == 0:
        until(lambda: replica in sender._rendezvous.waiting_replicas())


def test_replicas_join_and_leave_between_updates(address, tmp_path):
    def trainer(rank):
        with reshard.Sender(Rows(rank, 2), address) as sender:
            reports = [sender.send(1)]
            (tmp_path / "may join").touch()
            await_at_the_door(sender, rank, 7)
            reports.append(sender.send(2))
            until((tmp_path / "has left").exists)
            reports.append(sender.send(3))
            assert reports[-1].connect == 0
            return [report.replicas for report in reports]

    def leave(rank, receiver):
        receiver.close()
        (tmp_path / "has left").touch()

    first = engine_of(address, 0, [1, 2], after=leave)
    second = engine_of(address, 7, [2, 3], before=lambda: until((tmp_path / "may join").exists))
    assert run(Job(trainer, 2), first, second, seconds=60)[0] == [[(0,), (0, 7), (7,)]] * 2


@pytest.mark.parametrize("fault_kind", [signal.SIGKILL, signal.SIGSTOP], ids=["dies", "freezes"])
def test_a_lost_replica_fails_one_send_and_can_come_back(fault_kind, address, tmp_path):
    def trainer(rank):
        with reshard.Sender(Rows(rank, 2), address, replicas=2, options=BRIEF) as sender:
            sender.send(1)
            until(lambda: list(tmp_path.glob("faulty*")))
            time.sleep(0.2)
            with pytest.raises(reshard.PeerError, match=r"^replica 1: .*engine rank 1") as caught:
                sender.send(2)
            assert (caught.value.report.version, caught.value.report.replicas) == (2, (0,))
            # Its other rank waits at the door all the while.
            assert [sender.send(version).replicas for version in (3, 4)] == [(0,)] * 2
            if rank == 0 and fault_kind == signal.SIGSTOP:
                os.kill(int(next(tmp_path.glob("faulty*")).suffix[1:]), signal.SIGKILL)
            (tmp_path / "may restart").touch()
            await_at_the_door(sender, rank, 1)
            assert sender.send(5).replicas == (0, 1)

    def inject_fault(rank, receiver):
        if rank == 1:
            (tmp_path / f"faulty.{os.getpid()}").touch()
            os.kill(os.getpid(), fault_kind)
        assert "engine rank 1" in failure_of(receiver.receive)
        assert (receiver.version, receiver.receive().version) == (1, 5)

    def successor(rank):
        until((tmp_path / "may restart").exists)
        sink = Columns(1, 2)
        reshard.Receiver(sink, address, rank=1, world_size=2, replica=1).receive()
        assert sink.holds(5)

    healthy, failing = engine_of(address, 0, range(1, 6)), engine_of(address, 1, [1], after=inject_fault)
    run(Job(trainer, 2), healthy, failing, Job(successor, distributed=False), seconds=60)


def test_a_replica_that_never_comes_is_waited_for_once(address):
    def trainer(rank):
        with reshard.Sender(Rows(rank, 2), address, replicas=2, options=BRIEF) as sender:
            assert failure_of(lambda: sender.send(1)).startswith("PeerError: replica 1: the engine never joined")
            assert sender.send(2).replicas == (0,)

    run(Job(trainer, 2), engine_of(address, 0, [1, 2]), seconds=60)


def test_the_caller_can_name_the_replicas(address):
    def trainer(rank):
        with reshard.Sender(Rows(rank, 2), address, replicas=3) as sender:
            assert sender.send(1, replicas=[2, 0]).replicas == (0, 2)
            assert sender.send(2, replicas=[2]).replicas == (2,)
            failure = failure_of(lambda: sender.send(3, replicas=[2 * rank]))
            assert failure == "InputError: trainer rank 0 has replicas=[0], but trainer rank 1 has [2]"
            assert sender.send(3, replicas=[0, 2]).connect == 0

    run(Job(trainer, 2), engine_of(address, 0, [1, 3]), engine_of(address, 2, [1, 2, 3]), seconds=60)


def test_a_replica_in_the_trainers_process_joins_and_leaves(address):
    def both(rank):
        sender, sinks = reshard.Sender(Rows(rank, 2), address), [Columns(rank, 2), Columns(rank, 2)]
        first = reshard.Receiver(sinks[0], address, rank=rank, world_size=2)
        assert sender.send(1).replicas == (0,)
        _second = reshard.Receiver(sinks[1], address, rank=rank, world_size=2, replica=1)
        assert sender.send(2).replicas == (0, 1)
        first.close()
        assert sender.send(3).replicas == (1,)
        assert sinks[0].holds(2)
        assert sinks[1].holds(3)

    run(Job(both, 2), seconds=60)


@pytest.mark.parametrize("transport", ["shared_memory", "network"])
def test_a_restarted_trainer_has_another_layout_and_sends_the_same_version(transport, address, tmp_path):
    options = reshard.Options(transport=transport)

    def first(rank):
        source = Rows(rank, 3)
        sender = reshard.Sender(source, address, options=options)
        sender.send(1)
        source.release = lambda: os.kill(os.getpid(), signal.SIGKILL)
        failure_of(lambda: sender.send(2))

    def second(rank):
        until((tmp_path / "has failed").exists)
        until(lambda: rank == 1 or is_free(address))
        reshard.Sender(Rows(rank, 2), address, options=options).send(2)

    def carry_on(rank, receiver):
        assert "trainer rank" in failure_of(receiver.receive)
        assert receiver.version is None
        (tmp_path / "has failed").touch()
        assert receiver.receive().version == 2
        assert receiver._callbacks.sink.holds(2)

    run(Job(first, 3), Job(second, 2), engine_of(address, 0, [1], after=carry_on), seconds=60)


def is_free(address):
    try:
        sockets.listen(Address.parse(address)).close()
    except OSError:
        return False
    return True


def test_a_rank_of_an_earlier_trainer_cannot_join_a_later_one(address):
    def ranks():
        with ThreadPoolExecutor(2) as pool:
            old = [reshard.Sender(Rows(rank, 2), address, rank=rank, world_size=2) for rank in (0, 1)]
            received = pool.submit(lambda: reshard.Receiver(Columns(), address).receive())
            old[1].send(1, blocking=False)
            old[0].send(1)
            received.result()
        old[0].close()
        _new = reshard.Sender(Rows(0, 2), address, rank=0, world_size=2)
        assert failure_of(lambda: old[1].send(2)) == "PeerError: trainer rank 0 has closed the connection"
        assert "trainer rank 1 belongs to an earlier trainer" in failure_of(lambda: old[1].send(2))

    alone(ranks)


def test_the_failure_of_a_last_update_that_nobody_asks_about_is_logged(address, capfd):
    def both():
        logging.root.handlers.clear()  # They are pytest's.
        sink = Columns()
        sink.commit = mock.Mock(side_effect=OSError("no room"))
        sender, _receiver = reshard.Sender(Rows(), address), reshard.Receiver(sink, address)
        sender.send(4, blocking=False)
        end_the_interpreter()

    alone(both)
    assert "reshard failed to send version 4: target rank 0: OSError: no room" in capfd.readouterr().err
