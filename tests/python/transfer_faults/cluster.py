"""A trainer and an engine whose ranks are processes that do as they are told. kills.py and endurance.py drive them."""

import ctypes
import faulthandler
import gc
import multiprocessing
import os
import socket
import sys
import traceback
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

import reshard
from toys import part

SIDE = 192
SHARDS, WHOLES = ["s0", "s1", "s2", "s3"], ["w0", "w1", "w2"]
HANG_SECONDS = 90


def weights(name, seed):
    """Each element tells its tensor, its place and the seed."""
    start = (seed * 8 + (SHARDS + WHOLES).index(name)) * SIDE * SIDE
    bits = torch.arange(start, start + SIDE * SIDE) * 40503 % 0x7F000000
    return bits.to(torch.int32).view(torch.float32).view(SIDE, SIDE)


def box_of(axis, rank, ranks):
    return tuple(part(SIDE, rank, ranks) if at == axis else range(SIDE) for at in range(2))


def cut(tensor, box):
    return tensor[box[0].start : box[0].stop, box[1].start : box[1].stop]


class Rank:
    fault = None  # A call, and the signal that the process sends itself there.
    seed = 0

    def reach(self, call):
        if self.fault and self.fault[0] == call:
            number, self.fault = self.fault[1], None
            os.kill(os.getpid(), number)

    def set_fault(self, call, number):
        self.fault = call, number

    def usage(self):
        """Resident bytes, Python's objects, descriptors, threads and mappings."""
        # What the allocators keep for later comes and goes by megabytes.
        gc.collect()
        sys._clear_type_cache()
        ctypes.CDLL(None).malloc_trim(0)
        own = Path("/proc/self")
        resident = int((own / "statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        counts = (len(list((own / folder).iterdir())) for folder in ("fd", "task"))
        return resident, sys.getallocatedblocks(), *counts, len((own / "maps").read_text().splitlines())


class Trainer(Rank, reshard.Source):
    def __init__(self, address, options, rank, ranks, axis, replicas):
        self.box = box_of(axis, rank, ranks)
        self.replicas = range(replicas) if replicas > 1 else None  # So that it waits for one that is started again.
        self.sender = reshard.Sender(self, address, rank=rank, world_size=ranks, options=options)

    def describe(self):
        self.reach("describe")
        return [reshard.Buffer.holding(name, (SIDE, SIDE), torch.float32, self.box) for name in SHARDS + WHOLES]

    def acquire(self, version):
        self.reach("acquire")
        return self.tensors

    def release(self):
        self.reach("release")

    def update(self, version, seed):
        self.tensors = [cut(weights(name, seed), self.box).contiguous() for name in SHARDS + WHOLES]
        return self.sender.send(version, replicas=self.replicas)

    def close(self):
        self.sender.close()


class Engine(Rank, reshard.Sink):
    def __init__(self, address, options, rank, ranks, replica):
        self.box = box_of(1, rank, ranks)
        self.tensors = {name: torch.zeros(SIDE, len(self.box[1])) for name in SHARDS}
        self.tensors |= {name: torch.zeros(SIDE, SIDE) for name in WHOLES}
        self.receiver = reshard.Receiver(self, address, rank=rank, world_size=ranks, replica=replica, options=options)

    def describe(self, offer):
        self.reach("describe")
        shards = [reshard.Buffer.holding(name, (SIDE, SIDE), torch.float32, self.box) for name in SHARDS]
        return shards + [reshard.Buffer.holding(name, (SIDE, SIDE), torch.float32, None, "tensors") for name in WHOLES]

    def begin(self, version):
        self.reach("begin")
        return [self.tensors[name] for name in SHARDS]

    def take(self, group):
        self.reach("take")
        for name, tensor in group:
            self.tensors[name].copy_(tensor)

    def commit(self, version):
        self.reach("commit")

    def update(self, version, seed):
        return self.receiver.receive()

    def serve(self, version, seed):
        """As an engine's loop would: it may first have to hear that its last connection is gone."""
        with suppress(reshard.PeerError):
            return self.receiver.receive()
        return self.receiver.receive()

    def version(self):
        return self.receiver.version

    def holds(self, seed):
        wanted = {name: cut(weights(name, seed), self.box) for name in SHARDS} | {n: weights(n, seed) for n in WHOLES}
        return all(torch.equal(self.tensors[name].view(torch.int32), wanted[name].view(torch.int32)) for name in wanted)

    def close(self):
        self.receiver.close()


def obey(pipe, make):
    faulthandler.enable(sys.__stderr__)
    torch.set_num_threads(1)
    gc.freeze()
    rank = make()
    pipe.send(None)
    while True:
        method, arguments = pipe.recv()
        try:
            pipe.send(getattr(rank, method)(*arguments))
        except reshard.Error as error:
            pipe.send(error)
        except BaseException:
            pipe.send(RuntimeError(traceback.format_exc()))


class Process:
    """Forked from this one, which has imported PyTorch already."""

    def __init__(self, name, make):
        self.name = name
        self.replica = None  # An engine rank has one.
        self._pipe, theirs = multiprocessing.Pipe()
        self._process = multiprocessing.get_context("fork").Process(target=obey, args=(theirs, make), daemon=True)
        self._process.start()
        self.pid = self._process.pid
        theirs.close()
        self.answer()

    def tell(self, method, *arguments):
        with suppress(ConnectionError):
            self._pipe.send((method, arguments))

    def answer(self):
        """What it returned, or the reshard.Error that it raised."""
        assert self._pipe.poll(HANG_SECONDS), f"{self.name} hangs"
        try:
            answer = self._pipe.recv()
        except (EOFError, ConnectionError):
            self._process.join()
            raise AssertionError(f"{self.name} has crashed, with status {self._process.exitcode}") from None
        assert not isinstance(answer, RuntimeError), f"{self.name}: {answer}"
        return answer

    def ask(self, method, *arguments):
        self.tell(method, *arguments)
        return self.answer()

    def end(self):
        self._process.kill()
        self._process.join()
        self._pipe.close()


class Cluster:
    def __init__(self, address, transport, timeout, replicas):
        """Several replicas fan out."""
        self.replicas = replicas
        self._address = address
        self._options = {"transport": transport, "bucket_bytes": 8192, "group_bytes": 1, "threads": 1}
        self._timeout = timeout
        self.everyone = []
        self.trainers = []
        self.engines = []

    def start_trainer(self, ranks, axis):
        options = reshard.Options(timeout=self._timeout, fan_out=self.replicas > 1, **self._options)
        self.trainers = [
            self._start(
                f"trainer rank {rank}",
                lambda rank=rank: Trainer(self._address, options, rank, ranks, axis, self.replicas),
            )
            for rank in range(ranks)
        ]

    def start_engine_rank(self, place, ranks):
        """`place` is among the ranks of all replicas."""
        replica, rank = divmod(place, ranks)
        # It waits for the trainer to find out which of its ranks is silent, which can take longer than a timeout.
        options = reshard.Options(timeout=2 * self._timeout + 1, **self._options)
        process = self._start(f"engine rank {rank}", lambda: Engine(self._address, options, rank, ranks, replica))
        process.replica = replica
        self.engines[place : place + 1] = [process]

    def end(self, processes):
        for process in list(processes):
            process.end()
            self.everyone.remove(process)

    def update(self, version, seed, meanwhile=lambda: None):
        """It must succeed at the trainer's first try, with every bit right. Returns trainer rank 0's report."""
        for process in self.trainers + self.engines:
            process.tell("update" if process in self.trainers else "serve", version, seed)
        meanwhile()
        reports = [process.answer() for process in self.trainers + self.engines]
        assert all(isinstance(report, reshard.Report) and report.version == version for report in reports), reports
        self.check(version, seed)
        return reports[0]

    def check(self, version, seed):
        for engine in self.engines:
            assert engine.ask("version") == version, engine.name
            assert engine.ask("holds", seed), f"{engine.name} has wrong bits for version {version}"

    def _start(self, name, make):
        self.everyone.append(Process(name, make))
        return self.everyone[-1]


@contextmanager
def cluster_over(transport, timeout, replicas=1):
    # A socket that is bound but does not listen keeps the port from others, yet lets each trainer have it in turn.
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        cluster = Cluster(f"127.0.0.1:{holder.getsockname()[1]}", transport, timeout, replicas)
        try:
            yield cluster
        finally:
            cluster.end(cluster.everyone)
