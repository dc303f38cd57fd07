"""How the trainer's ranks keep in step around an engine."""

import os
import socket

import pytest
import torch.distributed as dist

import reshard
from jobs import Job, run
from reshard._control.store_group import all_gather_or_raise, default_address
from reshard._utils.job_store import current_run


def test_every_rank_gets_all_results_or_the_first_failure():
    def rank_of(rank):
        def fail():
            if rank:
                raise reshard.InputError(f"bad on {rank}")

        assert all_gather_or_raise(lambda: {"rank": rank}, 60) == [{"rank": other} for other in range(3)]
        with pytest.raises(reshard.InputError, match=r"^bad on 1$"):
            all_gather_or_raise(fail, 60)
        with pytest.raises(reshard.SystemError, match="ZeroDivisionError"):
            all_gather_or_raise(lambda: 1 / (2 - rank), 60)
        dist.barrier()
        if rank == 0:
            with pytest.raises(reshard.PeerError, match="trainer rank 1 is gone"):
                all_gather_or_raise(lambda: None, 0.05)

    run(Job(rank_of, 3))


def test_the_default_address_leaves_loopback_only_for_an_engine_elsewhere():
    def rank_of(rank):
        addresses = [default_address(True, 60)]
        for master in ("localhost", "trainer-0", "fd00::1"):
            os.environ["MASTER_ADDR"] = master
            addresses.append(default_address(rank == 0, 60))
        return addresses

    wanted = ["127.0.0.1:0", f"{socket.gethostname()}:0", "trainer-0:0", "[fd00::1]:0"]
    assert run(Job(rank_of, 2)) == [[wanted, wanted]]


@pytest.mark.parametrize("slow", [0, 2])
def test_all_name_a_rank_that_freezes_and_are_in_step_once_it_wakes(slow):
    def main(rank):
        """A short timeout begins only once all but the slow rank are known to be there, so load changes nothing."""
        store = dist.distributed_c10d._get_default_store()

        def work():
            if rank == slow:
                store.wait(["named"])
            elif rank == 0:
                store.wait([f"reshard/together/{current_run().name}/1/1"])

        all_gather_or_raise(lambda: None, 60)
        with pytest.raises(reshard.PeerError, match=f"trainer rank {slow} is gone"):
            all_gather_or_raise(work, 0.2 if 0 in (rank, slow) else 60)
        store.set("named", "")
        return all_gather_or_raise(lambda: rank, 30)

    assert run(Job(main, 3)) == [[[0, 1, 2]] * 3]
