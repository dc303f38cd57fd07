"""Ctrl-C, close() and the end of the program stop whatever waits."""

import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

import reshard
from failing import assert_all
from jobs import Job, end_the_interpreter, run
from toys import Columns, Rows, failure_of


def press_ctrl_c_during(action):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.5, signal.pthread_kill, (threading.main_thread().ident, signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        action()


@pytest.mark.parametrize(
    "wait",
    [
        lambda address: reshard.Sender(Rows(), address).send(1),
        lambda address: reshard.Sender(Rows(), address, replicas=2).send(1),
        lambda address: reshard.Sender(Rows(), address).send(1, blocking=False).result(),
        lambda address: reshard.Receiver(Columns(), address).receive(),
        lambda address: list(reshard.TensorReceiver(address).receive()),
        lambda address: (reshard.Sender(Rows(), address), list(reshard.TensorReceiver(address).receive())),
    ],
    ids=["send", "replicas", "handle", "receive", "groups", "groups-beside-a-sender"],
)
def test_ctrl_c_while_joining(wait, address):
    run(Job(lambda rank: press_ctrl_c_during(lambda: wait(address)), distributed=False), seconds=30)


@pytest.mark.parametrize("place", ["wait_released", "with"])
def test_ctrl_c_stops_an_update_in_the_background(place, address):
    def trainer(rank):
        sender = reshard.Sender(Rows(), address)
        sending = sender.send(1, blocking=False)

        def train():
            with sender:
                time.sleep(60)

        press_ctrl_c_during(train if place == "with" else sending.wait_released)
        # Otherwise its thread would keep the program from ending.
        assert sending.done()

    run(Job(trainer, distributed=False), seconds=30)


@pytest.mark.parametrize("method", ["release", "abort"])
def test_ctrl_c_in_a_call_that_cannot_fail_is_not_lost(method, address):
    def both(rank):
        source, sink = Rows(), Columns()
        setattr(source if method == "release" else sink, method, mock.Mock(side_effect=KeyboardInterrupt))
        if method == "abort":
            sink.commit = mock.Mock(side_effect=OSError)
        sender, _receiver = reshard.Sender(source, address), reshard.Receiver(sink, address)
        with pytest.raises(KeyboardInterrupt):
            sender.send(1)

    run(Job(both, distributed=False))


@pytest.mark.parametrize("place", ["waiting", "committing"])
def test_a_program_ends_while_its_daemon_thread_is_in_receive(place, address):
    class UsedAtExit:
        """Wakes the thread when the interpreter is already shutting down."""

        def __init__(self, sender):
            self.sender = sender

        def __del__(self, sleep=time.sleep):
            if place == "waiting":
                self.sender.close()
            sleep(0.5)

    def both(rank):
        has_committed = threading.Event()

        def commit(version):
            has_committed.set()
            while place == "committing":
                time.sleep(0.01)

        def engine():
            sink = Columns()
            sink.commit = commit
            receiver = reshard.Receiver(sink, address)
            while True:
                receiver.receive()

        threading.Thread(target=engine, daemon=True).start()
        sys.last_value = UsedAtExit(reshard.Sender(Rows(), address))
        trainer = threading.Thread(target=sys.last_value.sender.send, args=(1,), daemon=True)
        trainer.start()
        has_committed.wait()
        if place == "waiting":
            trainer.join()
            time.sleep(0.2)
        end_the_interpreter()

    run(Job(both, distributed=False), seconds=30)


def test_close_reaches_an_engine_on_another_thread(address):
    def both(rank):
        sender, receiver = reshard.Sender(Rows(), address), reshard.Receiver(Columns(), address)
        sender.send(1)
        receiver.receive()
        with ThreadPoolExecutor() as engine:
            failure = engine.submit(failure_of, receiver.receive)
            sender.close()
            assert failure.result() == "PeerError: trainer rank 0 has closed the connection"

    run(Job(both, distributed=False), seconds=30)


@pytest.mark.parametrize("replicas", [1, 2])
def test_ctrl_c_in_an_update_reaches_the_engine(replicas, address, tmp_path):
    def trainer(rank):
        sender = reshard.Sender(Rows(), address, replicas=replicas)
        sender.connect()
        press_ctrl_c_during(lambda: sender.send(1))
        (tmp_path / "pressed").touch()
        sender.send(2)

    def engine(replica):
        sink = Columns()
        receiver = reshard.Receiver(sink, address, replica=replica)
        receiver.connect()
        while not (tmp_path / "pressed").exists():
            time.sleep(0.01)
        assert failure_of(receiver.receive) == "PeerError: trainer rank 0 was interrupted"
        assert sink.is_untouched()
        assert receiver.receive().version == 2

    run(Job(trainer), Job(engine, replicas, distributed=False), seconds=30)


@pytest.mark.parametrize("exits", [False, True])
@pytest.mark.parametrize("call", ["connect", "first send", "later send"])
def test_close_in_a_signal_handler_ends_the_senders_call(call, exits, address):
    def both(rank):
        sender = reshard.Sender(Rows(), address)
        if call == "later send":
            with ThreadPoolExecutor(1) as engine:
                receiver = engine.submit(reshard.Receiver, Columns(), address).result()
                engine.submit(receiver.receive)
                sender.send(1)
        signal.signal(signal.SIGALRM, lambda *_: (sender.close(), exits and sys.exit(0)))
        signal.setitimer(signal.ITIMER_REAL, 0.3)
        with pytest.raises(SystemExit) if exits else pytest.raises(reshard.PeerError, match="interrupted"):
            sender.connect() if call == "connect" else sender.send(2)
        assert failure_of(lambda: sender.send(3)) == "InputError: the sender is closed"
        reshard.Sender(Rows(), address).close()  # The address is free.

    run(Job(both, distributed=False), seconds=30)


def test_a_source_that_sends_is_refused():
    def both(rank):
        source = Rows()
        sender = reshard.Sender(source, "127.0.0.1:0")
        source.describe = lambda: sender.send(2)
        with reshard.Receiver(Columns(), sender.address):
            assert "cannot begin from within another" in failure_of(lambda: sender.send(1))

    run(Job(both, distributed=False), seconds=30)


@pytest.mark.parametrize("takes_groups", [False, True])
@pytest.mark.parametrize("closer", ["thread", "signal handler"])
def test_close_ends_a_receive_that_waits(closer, takes_groups, address, tmp_path):
    def trainer(rank):
        sender = reshard.Sender(Rows(), address)
        sender.connect()
        while not (tmp_path / "ended").exists():
            time.sleep(0.01)
        return failure_of(lambda: sender.send(1))

    def engine(rank):
        receiver = reshard.TensorReceiver(address) if takes_groups else reshard.Receiver(Columns(), address)
        receiver.connect()
        if closer == "thread":
            threading.Timer(0.2, receiver.close).start()
        else:
            signal.signal(signal.SIGALRM, lambda *_: receiver.close())
            signal.setitimer(signal.ITIMER_REAL, 0.2)
        failure = failure_of((lambda: list(receiver.receive())) if takes_groups else receiver.receive)
        (tmp_path / "ended").touch()
        return failure

    assert_all(run(Job(trainer), Job(engine), seconds=30), "PeerError", "engine rank 0 was interrupted")
