"""Runs jobs of several ranks, as torchrun would, but forked: PyTorch is imported once, and closures can be jobs."""

import atexit
import contextlib
import ctypes
import errno
import faulthandler
import multiprocessing
import os
import pickle
import secrets
import signal
import socket
import tempfile
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist

# PyTorch makes its thread pool anew after a fork, and fails if two threads are the first to need it.
os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))

PROGRAM = os.environ.get("RESHARD") or Path(__file__).resolve().parents[2] / "build" / "release" / "reshard"


@dataclass
class Job:
    """`function(rank)` on each of `ranks` processes, which have a default process group of their own, over gloo."""

    function: Callable
    ranks: int = 1
    distributed: bool = True


def free_address():
    """Its port is below those that the kernel hands out, or one of Gloo's many sockets might get it first."""
    lowest = int(Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split()[0])
    ports = range(5000, lowest) if lowest > 10_000 else [0]
    while True:
        try:
            with socket.create_server(("127.0.0.1", secrets.choice(ports))) as probe:
                return f"127.0.0.1:{probe.getsockname()[1]}"
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise


def run_rank(job, rank, store, result):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(job.ranks))
    faulthandler.register(signal.SIGRTMIN, os.open(result.with_suffix(".stacks"), os.O_WRONLY | os.O_CREAT), chain=True)
    try:
        if job.distributed:
            dist.init_process_group("gloo", store=dist.FileStore(str(store)), rank=rank, world_size=job.ranks)
        result.write_bytes(pickle.dumps(job.function(rank)))
    except BaseException:
        result.with_suffix(".error").write_text(traceback.format_exc())
        os._exit(1)


def descendants_of(pid):
    """Not through psutil, which the machine that runs tools/test-gpu need not have."""
    for status in Path("/proc").glob("[0-9]*/status"):
        with contextlib.suppress(OSError):  # A process may end meanwhile.
            if f"\nPPid:\t{pid}\n" in status.read_text():
                child = int(status.parent.name)
                yield child
                yield from descendants_of(child)


def end_hung(process):
    """It writes down its stacks first. What it started ends too, as CTest would wait for their output."""
    descendants = list(descendants_of(process.pid))
    os.kill(process.pid, signal.SIGRTMIN)
    process.join(1)
    process.kill()
    process.join()
    for pid in descendants:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


def run(*jobs, seconds=120):
    """Runs the jobs side by side. Returns, for each, a list of what its ranks returned, or None for one that died."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        results = [[folder / f"job{index}-rank{rank}" for rank in range(job.ranks)] for index, job in enumerate(jobs)]
        processes = [
            multiprocessing.get_context("fork").Process(target=run_rank, args=(job, rank, folder / str(index), result))
            for index, job in enumerate(jobs)
            for rank, result in enumerate(results[index])
        ]
        for process in processes:
            process.start()
        deadline = time.monotonic() + seconds
        while any(process.is_alive() for process in processes) and time.monotonic() < deadline:
            if any(folder.glob("*.error")):
                deadline = min(deadline, time.monotonic() + 1)
            time.sleep(0.02)
        hung = [process for process in processes if process.is_alive()]
        for process in hung:
            end_hung(process)
        errors = [f"{path.stem}: {path.read_text()}" for path in sorted(folder.glob("*.error"), key=os.path.getmtime)]
        assert not errors, "\n".join(errors)
        stacks = "".join(path.read_text() for path in sorted(folder.glob("*.stacks")))
        assert not hung, f"{len(hung)} processes were still running after {seconds} s\n{stacks}"
        crashes = [process.exitcode for process in processes if process.exitcode not in (0, -9)]
        assert not crashes, f"processes ended with the statuses {crashes}"
        return [[pickle.loads(path.read_bytes()) if path.exists() else None for path in job] for job in results]


def assert_same_bits(got, wanted):
    """Both map names to tensors."""
    assert wanted
    assert sorted(got) == sorted(wanted)
    for name, tensor in wanted.items():
        assert (got[name].dtype, got[name].shape) == (tensor.dtype, tensor.shape), name
        assert torch.equal(*(t.contiguous().view(-1).view(torch.uint8) for t in (got[name], tensor))), name


def end_the_interpreter(*handlers):
    """As at the end of a script. A rank that returns skips all that. `handlers` are all that runs at exit."""
    atexit._clear()  # They are the parent's, and would remove its folders.
    for handler in reversed(handlers):
        atexit.register(handler)
    ctypes.pythonapi.Py_Exit(0)
