"""Runs a function on every rank of a Gloo process group on this host."""

import os
import pickle
import tempfile
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import TypeVar

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import start_processes

Result = TypeVar("Result")

# Ranks are forked, so that a framework is imported once, and a fork must not inherit a thread pool.
torch.set_num_threads(1)
os.environ["GLOO_SOCKET_IFNAME"] = "lo"


def run_ranks(size: int, work: Callable[[], Result]) -> list[Result]:
    """Returns what `work` gave on each of `size` ranks. If a rank fails, stops the others and raises."""
    with tempfile.TemporaryDirectory() as folder:

        def main(rank: int) -> None:
            dist.init_process_group(
                "gloo", init_method=f"file://{folder}/store", rank=rank, world_size=size, timeout=timedelta(minutes=2)
            )
            Path(folder, str(rank)).write_bytes(pickle.dumps(work()))
            dist.barrier()

        start_processes(main, nprocs=size, start_method="fork")  # type: ignore[no-untyped-call, unused-ignore]
        return [pickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(size)]
