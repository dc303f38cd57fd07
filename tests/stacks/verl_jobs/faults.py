"""Faults to put into an engine's rank, by inside.on_engine_ranks, or a trainer's, by inside.on_trainer_ranks."""

import contextlib
import os
import signal
from functools import partial

from reshard import Sender
from reshard._engines import TracedSink

TIMEOUT = 15  # For the tests that wait it out. A busy machine must connect within it.


def once(kind, name, replacement):
    """The next call of that method goes to `replacement`, which gets a function that makes the call."""
    method = getattr(kind, name)

    def replace(*arguments, **keywords):
        setattr(kind, name, method)
        return replacement(partial(method, *arguments, **keywords))

    setattr(kind, name, replace)


def _freeze_before(call):
    os.kill(os.getpid(), signal.SIGSTOP)
    return call()


def fail_the_next_commit(model):
    def fail(commit):
        raise RuntimeError("a fault")

    once(TracedSink, "commit", fail)


def spoil_after_the_next_commit(model):
    def spoil(commit):
        commit()
        model.model.norm.weight.data[3] += 1

    once(TracedSink, "commit", spoil)


def freeze_in_the_next_commit(model):
    once(TracedSink, "commit", _freeze_before)
    return os.getpid()


def freeze_in_the_next_send(worker, rank):
    if worker.rank == rank:
        once(Sender, "start", _freeze_before)
    return os.getpid()


def freeze(processes):
    for process in processes:
        os.kill(process, signal.SIGSTOP)
    return processes


@contextlib.contextmanager
def thawing(processes):
    try:
        yield
    finally:
        for process in processes:
            os.kill(process, signal.SIGCONT)
