"""Forks, exits and limits: each gives an exception or a clean end, and never a signal or a hang."""

import faulthandler
import gc
import os
import resource
import signal
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch

import reshard
from jobs import Job, end_the_interpreter, run
from reshard._control import Candidate, Coordinator, SenderTransfer, Updater
from reshard._control.store_group import all_gather_or_raise
from reshard._utils import lifetime
from toys import Columns, Rows, alone, failure_of, module, until

TRANSPORTS = ["shared_memory", "network"]


class Pair:
    """A sender, and a receiver that a thread of its own has made."""

    def __init__(self, source, sink, **options):
        options = reshard.Options(timeout=20, **options)
        self.sender = reshard.Sender(source, "127.0.0.1:0", options=options)
        self.engine = ThreadPoolExecutor(1)
        self.receiver = self.engine.submit(reshard.Receiver, sink, self.sender.address, options=options).result()

    def update(self, version):
        received = self.engine.submit(self.receiver.receive)
        self.sender.send(version)
        received.result()


def descriptors():
    links = {}
    for path in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            links[int(path.name)] = str(path.readlink())
    return links


def sockets():
    return {link for link in descriptors().values() if link.startswith("socket:")}


def in_child(action):
    """Forks, and waits for the child to run `action` and then end as a script does."""
    if not (child := os.fork()):
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(20)
        try:
            action()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        end_the_interpreter()
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_forked_process_has_no_socket_and_can_harm_nothing(transport):
    def both():
        before, sink = sockets(), Columns()
        pairs = [Pair(Rows(), sink, transport=transport, threads=2)]
        pairs[0].update(1)
        assert len(sockets() - before) >= 3

        def child():
            assert sockets() <= before
            pair = pairs.pop()
            for call in partial(pair.sender.send, 9), pair.sender.connect, pair.receiver.receive, pair.receiver.audit:
                assert f"belongs to the process {os.getppid()}" in failure_of(call)
            pair.sender.close()
            pair.receiver.close()
            del pair, call
            gc.collect()
            Pair(Rows(), own := Columns(), transport=transport).update(5)
            assert own.holds(5)

        in_child(child)
        pairs[0].update(2)
        assert sink.holds(2)

    alone(both)


def test_a_process_that_is_forked_in_an_update_waits_for_none_of_it():
    def both():
        with reshard.Sender(Rows(), "127.0.0.1:0") as sender:
            sending = sender.send(1, blocking=False)

            def child():
                assert "was forked" in failure_of(sending.result)
                assert "was forked" in failure_of(sending.wait_released)
                sender.__exit__(KeyboardInterrupt)
                # It is an engine like any other, though its parent's thread has made a Sender for that address.
                reshard.Receiver(sink := Columns(), sender.address).receive()
                assert sink.holds(1)

            in_child(child)
            assert sending.result().version == 1

    alone(both)


def test_a_forked_process_makes_no_call_to_an_updaters_engines():
    def trainer():
        engine = mock.Mock()
        coordinator = Coordinator(lambda: [Candidate("engine", True, lambda: engine)], 20)
        transfer = SenderTransfer(coordinator, Rows(), level=3, address="127.0.0.1:0", options=reshard.Options())
        updater = Updater(coordinator, transfer)
        transfer.connect(anew=True)
        engine.reset_mock()

        def child():
            for call in partial(updater.update, 1), updater.wake_up, updater.audit:
                assert "was forked" in failure_of(call)
            updater.close()
            assert not engine.mock_calls

        in_child(child)
        updater.close()
        until(lambda: engine.disconnect.called)

    alone(trainer)


def test_no_fork_gets_a_socket_while_another_thread_connects():
    def both():
        def connect():
            for transport in TRANSPORTS * 3:
                pair = Pair(Rows(), Columns(), transport=transport)
                pair.update(1)
                pair.receiver.close()
                pair.sender.close()

        before = sockets()
        with ThreadPoolExecutor(1) as other:
            connecting = other.submit(connect)
            while not connecting.done():
                if not (child := os.fork()):
                    os._exit(len(sockets() - before))
                assert os.waitpid(child, 0)[1] == 0
            connecting.result()

    alone(both)


@pytest.mark.parametrize("faulty", ["trainer", "engine"])
def test_a_death_shows_at_once_though_a_forked_process_lives_on(faulty, address, tmp_path):
    options = reshard.Options(transport="network")

    def die():
        if not os.fork():
            signal.alarm(60)
            until((tmp_path / "over").exists)
            os._exit(0)
        os.kill(os.getpid(), signal.SIGKILL)

    def main(rank):
        is_trainer = rank == 0
        if is_trainer:
            update = partial(reshard.Sender(Rows(), address, options=options).send, 1)
        else:
            update = reshard.Receiver(Columns(), address, options=options).receive
        update()
        if is_trainer == (faulty == "trainer"):
            die()
        assert f"{faulty} rank 0 is gone" in failure_of(update)
        if faulty == "trainer":
            until(lambda: outcome_of(lambda: reshard.Sender(Rows(), address).close()) == "done")
        (tmp_path / "over").touch()

    run(Job(main, 2, distributed=False), seconds=30)


@pytest.mark.parametrize(
    "options",
    [{"transport": "network"}, {"transport": "shared_memory", "threads": 2}, {"transport": "network", "delta": True}],
    ids=str,
)
@pytest.mark.parametrize("engine", ["module", "tensors"])
def test_a_program_ends_in_silence_while_its_daemon_threads_update(engine, options, capfd):
    class Busy(Rows):
        def acquire(self, version):
            torch.ones(128, 128) @ torch.ones(128, 128)  # PyTorch lets go of the GIL in there.
            return super().acquire(version)

    def both():
        def forever(call):
            while True:
                call()
                rounds.append(None)

        def serve():
            if engine == "module":
                forever(reshard.Receiver(module(w=torch.zeros(37, 50)), sender.address).receive)
            receiver = reshard.TensorReceiver(sender.address)
            forever(lambda: list(receiver.receive()))

        rounds = []
        sender = reshard.Sender(Busy(), "127.0.0.1:0", options=reshard.Options(**options))
        for target in serve, partial(forever, partial(sender.send, 1)):
            threading.Thread(target=target, daemon=True).start()
        until(lambda: len(rounds) > 10)
        threading.excepthook, sys.stderr = threading.__excepthook__, sys.__stderr__
        end_the_interpreter(lifetime._end_calls, lambda: lifetime._calls and print("calls are left", flush=True))

    alone(both)
    assert capfd.readouterr() == ("", "")


def test_a_program_ends_while_its_daemon_threads_wait_for_another_trainer_rank():
    def main(rank):
        if rank == 1:
            for wait in partial(reshard.Sender, Rows(), "127.0.0.1:0"), partial(all_gather_or_raise, lambda: None, 60):
                threading.Thread(target=wait, daemon=True).start()
            until(lambda: len(lifetime._calls) == 2)
            end_the_interpreter(lifetime._end_calls, lambda: lifetime._calls and os._exit(1))

    run(Job(main, 2), seconds=30)


def outcome_of(call):
    try:
        call()
    except reshard.Error as error:
        return f"{type(error).__name__}: {error}"
    return "done"


def sweep(transport, side, limited, address):
    """Tries an update with more and more room on one side, until it succeeds. Returns the failures of that side.

    The same Sender or Receiver then serves for the next try, if there is one by then.
    """
    options = reshard.Options(transport=transport, threads=2, timeout=20)
    sink = Columns()

    def main(rank):
        faulthandler.enable(sys.__stderr__)
        ends = []

        def update():
            if not ends:
                make = partial(reshard.Receiver, sink) if rank else partial(reshard.Sender, Rows())
                ends.append(make(address, options=options))
            return ends[0].receive() if rank else ends[0].send(1, blocking=False).result()

        outcomes = []
        while "done" not in outcomes:
            if (side == "engine") == rank:
                outcomes.append(limited(len(outcomes), partial(outcome_of, update)))
            else:
                outcomes.append(outcome_of(update))
        assert not rank or sink.holds(1)
        return outcomes[:-1]

    (failures,) = run(Job(main, 2, distributed=False), seconds=60)
    assert failures[side == "engine"]
    return failures[side == "engine"]


@pytest.mark.parametrize("side", ["trainer", "engine"])
@pytest.mark.parametrize("transport", TRANSPORTS)
def test_too_few_descriptors_are_an_error_at_every_step(transport, side, address):
    taken = []

    def limited(room, action):
        if not taken:
            resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
            with suppress(OSError):
                while True:
                    taken.append(os.dup(0))
        else:
            os.close(taken.pop())
        if (outcome := action()) == "done":
            os.closerange(taken[-8], taken[-1] + 1)
        return outcome

    for failure in sweep(transport, side, limited, address):
        assert failure.startswith("SystemError") and "cannot reach" not in failure


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can run a rank as a user that has no other threads")
@pytest.mark.parametrize("side", ["trainer", "engine"])
def test_too_few_threads_are_an_error_at_every_step(side, address, monkeypatch):
    def limited(room, action):
        resource.setrlimit(resource.RLIMIT_NPROC, (room + 1, 100))
        os.setresuid(user := 1_000_000 + os.getpid(), user, 0)
        try:
            return action()
        finally:
            os.setresuid(0, 0, 0)

    monkeypatch.setenv("RESHARD_TOKEN", "for two users")
    for failure in sweep("network", side, limited, address):
        assert failure.startswith("SystemError")


@pytest.mark.parametrize("side", ["trainer", "engine"])
@pytest.mark.parametrize("transport", TRANSPORTS)
def test_too_little_memory_is_an_error_at_every_step(transport, side, address):
    def limited(room, action):
        for _ in range(0 if room else 32):  # They take the stacks that earlier threads have left for reuse.
            threading.Thread(target=threading.Event().wait, daemon=True).start()
        mapped = int(Path("/proc/self/statm").read_text().split()[0]) * os.sysconf("SC_PAGE_SIZE")
        resource.setrlimit(resource.RLIMIT_AS, (mapped + (1 + 3 * room << 20), resource.RLIM_INFINITY))
        try:
            return action()
        finally:
            resource.setrlimit(resource.RLIMIT_AS, (resource.RLIM_INFINITY,) * 2)

    for failure in sweep(transport, side, limited, address):
        assert failure.startswith("SystemError")
