"""A trainer that is started again on a store that has outlived it, as under torchrun."""

import os
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist
from torch.testing._internal.distributed import fake_pg  # noqa: F401

import reshard
from jobs import Job, run
from reshard._control.store_group import all_gather_or_raise
from toys import Columns, Rows, failure_of, until

QUICK = reshard.Options(timeout=0.2)


@pytest.fixture
def start(tmp_path):
    """Starts a process group on one store. Gloo itself would trip over its old keys, and reshard needs no backend."""
    path = str(tmp_path / "store")
    _keeps_the_file = dist.FileStore(path)
    yield lambda rank: dist.init_process_group("fake", store=dist.FileStore(path), rank=rank, world_size=2)


def in_turn(rank, first, flag):
    if rank == first:
        flag.touch()
    else:
        until(flag.exists)
        time.sleep(0.3)


def send_and_check(sender, rank, version):
    sink = Columns()
    with ThreadPoolExecutor(1) as engine:
        received = engine.submit(lambda: rank == 0 and reshard.Receiver(sink, sender.address).receive())
        sender.send(version)
        received.result()
    assert rank != 0 or sink.holds(version)


@pytest.mark.parametrize(
    ("end", "port", "first"),
    [
        ("killed", "fixed", 1),
        ("killed", "free", 1),
        ("killed", "free", 0),
        ("rank 1 never came", "fixed", 1),
        ("rank 1 never came", "free", 1),
        ("the address was taken", "fixed", 1),
    ],
)
def test_a_restarted_trainer_sends_whichever_rank_is_first(end, port, first, start, address, tmp_path):
    place = address if port == "fixed" else "127.0.0.1:0"

    def earlier(rank):
        start(rank)
        if end == "killed":
            sender = reshard.Sender(Rows(rank, 2), place)
            send_and_check(sender, rank, 1)
            os._exit(0)
        elif rank == 0 and end == "the address was taken":
            with socket.create_server(("127.0.0.1", int(address.split(":")[1]))):
                assert "is taken" in failure_of(lambda: reshard.Sender(Rows(), place, options=QUICK))
        elif rank == 0:
            reshard.Sender(Rows(), place, options=QUICK).close()

    def later(rank):
        start(rank)
        in_turn(rank, first, tmp_path / "first")
        with reshard.Sender(Rows(rank, 2), place) as sender:
            send_and_check(sender, rank, 2)
            return sender.address

    run(Job(earlier, 2, distributed=False), seconds=60)
    ((ours, theirs),) = run(Job(later, 2, distributed=False), seconds=60)
    assert ours == theirs


def test_a_rank_that_survives_forms_a_new_trainer_with_one_that_is_new(start, tmp_path):
    """As Ray's actors may. Its old Sender is even left open."""

    def main(process):
        rank, senders = min(process, 1), []
        if process != 2:
            start(rank)
            assert all_gather_or_raise(lambda: "old", 30) == ["old", "old"]
            senders.append(reshard.Sender(Rows(rank, 2), "127.0.0.1:0"))
            send_and_check(senders[-1], rank, 1)
            dist.destroy_process_group()
            (tmp_path / f"ended{rank}").touch()
        if process != 1:
            until(lambda: len(list(tmp_path.glob("ended*"))) == 2)
            start(rank)
            in_turn(rank, 1, tmp_path / "first")
            senders.append(reshard.Sender(Rows(rank, 2), "127.0.0.1:0"))
            assert all_gather_or_raise(lambda: "new", 30) == ["new", "new"]
            send_and_check(senders[-1], rank, 2)

    run(Job(main, 3, distributed=False), seconds=60)


@pytest.mark.parametrize(("end", "first"), [("rank 0 alone", 1), ("rank 1 alone", 0), ("rank 0 died in a call", 0)])
def test_restarted_ranks_hear_nothing_of_what_the_earlier_ones_agreed(end, first, start, tmp_path):
    def earlier(rank):
        start(rank)
        if end == "rank 0 died in a call":
            all_gather_or_raise(lambda: "old", 30)
        if rank == (end != "rank 0 alone"):
            assert "is gone" in failure_of(lambda: all_gather_or_raise(lambda: "old", 0.1))

    def later(rank):
        start(rank)
        in_turn(rank, first, tmp_path / "first")
        return [all_gather_or_raise(lambda: rank, 30) for _ in range(2)]

    run(Job(earlier, 2, distributed=False), seconds=60)
    assert run(Job(later, 2, distributed=False), seconds=60) == [[[[0, 1]] * 2] * 2]


def test_rank_0_waits_for_no_other_to_make_its_sender_but_stays_for_a_late_one():
    def main(rank):
        if rank == 0:
            sender = reshard.Sender(Rows(), "127.0.0.1:0")
        dist.barrier()
        if rank == 1:
            time.sleep(0.3)
            sender = reshard.Sender(Rows(), "127.0.0.1:0", options=reshard.Options(timeout=20))
        sender.close()
        return sender.address

    ((ours, theirs),) = run(Job(main, 2))
    assert ours == theirs
