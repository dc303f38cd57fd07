"""Whatever goes wrong, every rank gets an exception that names the cause."""

import os
import signal
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import reshard
from jobs import Job, assert_same_bits, end_the_interpreter, run
from models import build, held, shard
from reshard._rendezvous.acceptor import Acceptor
from toys import Columns, Rows, failure_of

BRIEF = reshard.Options(timeout=2)


def failing_trainer(address, ranks=2, source=Rows, **settings):
    return Job(lambda rank: failure_of(lambda: reshard.Sender(source(rank, ranks), address, **settings).send(1)), ranks)


def failing_engine(address, ranks, world_size=None, **settings):
    def engine(rank):
        sink = Columns(rank, world_size or ranks)
        place = {"rank": rank, "world_size": world_size or ranks} | settings
        failure = failure_of(reshard.Receiver(sink, address, **place).receive)
        assert sink.is_untouched()
        return failure

    return Job(engine, ranks, distributed=False)


def assert_all(jobs, kind, *phrases):
    for failure in (failure for job in jobs for failure in job):
        assert failure.startswith(f"{kind}: "), failure
        assert all(phrase in failure for phrase in phrases), failure


def with_a_value_head():
    model = build("llama", 1)
    model.value_head = torch.nn.Linear(4, 1, bias=False)
    return model


@pytest.mark.parametrize(
    ("make", "phrase"),
    [(with_a_value_head, "missing from the source: value_head.weight"), (lambda: build("gemma"), "in the source, but")],
    ids=["names", "shapes"],
)
def test_different_models(make, phrase, address):
    def engine(rank):
        model = make()
        before = held(model)
        receiver = reshard.Receiver(model, address, rank=rank, world_size=2)
        failure = failure_of(receiver.receive)
        assert_same_bits(held(model), before)
        assert receiver.version is None
        return failure

    trainer = failing_trainer(address, source=lambda *_: shard(build("llama")))
    assert_all(run(trainer, Job(engine, 2)), "InputError", phrase)


def test_an_engine_rank_never_joins(address):
    jobs = failing_trainer(address, options=BRIEF), failing_engine(address, 2, 3, options=BRIEF)
    assert_all(run(*jobs), "PeerError", "engine rank 2 never joined")


def test_a_trainer_rank_never_joins(address):
    def trainer(rank):
        sender = reshard.Sender(Rows(0, 2), address, rank=0, world_size=2, options=reshard.Options(timeout=4))
        return failure_of(sender.connect)

    # The engine gives up first, and must still know why.
    jobs = Job(trainer), failing_engine(address, 2, options=BRIEF)
    assert_all(run(*jobs), "PeerError", "trainer rank 1 never joined")


def test_rank_0_is_named_if_it_freezes_while_it_waits_for_another(address, tmp_path):
    def trainer(rank):
        def send_status(acceptor, group_ids, status, original=Acceptor.send_status):
            original(acceptor, group_ids, status)
            if acceptor.waiting_in(0):
                (tmp_path / str(os.getpid())).touch()
                signal.raise_signal(signal.SIGSTOP)

        Acceptor.send_status = send_status
        reshard.Sender(Rows(0, 2), address, rank=0, world_size=2).connect()

    def engine(rank):
        failure = failure_of(reshard.Receiver(Columns(), address, options=reshard.Options(timeout=4)).receive)
        os.kill(int(next(tmp_path.iterdir()).name), signal.SIGKILL)
        return failure

    _, engines = run(Job(trainer), Job(engine, distributed=False), seconds=30)
    assert_all([engines], "PeerError", "trainer rank 0 has fallen silent")


def test_there_is_no_trainer_or_no_engine(address):
    assert_all(run(failing_engine(address, 1, options=BRIEF)), "PeerError", f"nothing listens at {address}")
    assert_all(run(failing_trainer(address, options=BRIEF)), "PeerError", "the engine never joined")


@pytest.mark.parametrize("occupant", ["socket", "store"])
def test_the_address_is_taken(occupant, address, tmp_path):
    host, port = address.split(":")
    taken = tmp_path / "taken"

    def occupy(rank):
        listener = socket.create_server((host, int(port)))
        if occupant == "store":
            _store = dist.TCPStore(host, int(port), None, True, timedelta(minutes=1), False, False, listener.fileno())
        taken.touch()
        while len(list(tmp_path.iterdir())) < 5:
            time.sleep(0.05)

    def later(job):
        def function(rank):
            while not taken.exists():
                time.sleep(0.01)
            failure = job.function(rank)
            (tmp_path / str(os.getpid())).touch()
            return failure

        return Job(function, job.ranks, job.distributed)

    jobs = Job(occupy), later(failing_trainer(address)), later(failing_engine(address, 2, options=BRIEF))
    _, trainers, engines = run(*jobs)
    assert_all([trainers], "InputError", f"the address {address} is taken")
    # It cannot be told from a trainer that is frozen.
    assert_all([engines], "PeerError", f"does not answer at {address}, or something else has taken that address")


@pytest.mark.parametrize(
    ("engine", "phrase"),
    [
        ({"ranks": 2, "world_size": 3, "rank": 0}, "engine rank 0 joined 2 times"),
        ({"ranks": 1, "options": reshard.Options(bucket_bytes=128)}, "bucket_bytes is 256 on trainer rank 0, but 128"),
    ],
)
def test_ranks_with_clashing_arguments(engine, phrase, address):
    trainer = failing_trainer(address, 1, options=reshard.Options(bucket_bytes=256))
    assert_all(run(trainer, failing_engine(address, **engine)), "InputError", phrase)


def test_close_frees_the_address_even_while_an_exception_is_kept(address):
    def trainer(rank):
        kept = []
        for _ in range(2):
            source = mock.Mock(reshard.Source, describe=mock.Mock(side_effect=reshard.InputError("no")))
            sender = reshard.Sender(source, address)
            with (
                sender,
                reshard.Receiver(Columns(), address),
                pytest.raises(reshard.InputError, match=r"^no$") as caught,
            ):
                sender.connect()
            kept.append(caught.value)

    run(Job(trainer))


@pytest.mark.parametrize(
    ("side", "method", "aftermath"),
    [("source", "acquire", "untouched"), ("sink", "begin", "untouched"), ("sink", "commit", "incomplete")],
)
def test_an_exception_reaches_every_rank_and_the_update_can_be_repeated(side, method, aftermath, address):
    def fail_once(endpoint, is_faulty, update):
        update(1)
        fault = mock.patch.object(endpoint, method, side_effect=KeyError("lost")) if is_faulty else nullcontext()
        with fault, pytest.raises(reshard.SystemError, match=r"rank 1: .*KeyError: 'lost'") as caught:
            update(2)
        assert isinstance(caught.value.__cause__, KeyError) == is_faulty

    def trainer(rank):
        source = Rows(rank, 2)
        sender = reshard.Sender(source, address)
        fail_once(source, side == "source" and rank == 1, sender.send)
        assert sender.send(3).connect == 0
        assert source.calls[1::2] == ["release"] * (len(source.calls) // 2)

    def engine(rank):
        sink = Columns(rank, 2)
        receiver = reshard.Receiver(sink, address, rank=rank, world_size=2)
        fail_once(sink, side == "sink" and rank == 1, lambda version: receiver.receive())
        if rank == 0:
            assert sink.calls[-1] == f"abort {aftermath}"
        assert receiver.version == (1 if aftermath == "untouched" else None)
        assert sink.holds(1 if aftermath == "untouched" else 2)
        receiver.receive()
        assert sink.holds(3)

    run(Job(trainer, 2), Job(engine, 2, distributed=False))


def test_trainer_ranks_disagree_on_the_version(address):
    trainer = Job(lambda rank: failure_of(lambda: reshard.Sender(Rows(rank, 2), address).send(rank)), 2)
    assert_all(run(trainer, failing_engine(address, 1)), "InputError", 'trainer rank 1 has "version 1"')


@pytest.mark.parametrize("transport", ["shared_memory", "network"])
def test_a_rank_dies_in_mid_stream_and_a_new_engine_takes_over(transport, address):
    options = reshard.Options(transport=transport, bucket_bytes=64, group_bytes=1)

    def model():
        return torch.nn.Sequential(*(torch.nn.Linear(16, 16) for _ in range(8)))

    def trainer(rank):
        sender = reshard.Sender(fully_shard(model()), address, options=options)
        failure = failure_of(lambda: sender.send(1))
        assert sender.send(2).connect > 0
        return failure

    def engine(rank):
        receiver = reshard.TensorReceiver(address, rank=rank, world_size=2)

        def take():
            for _ in receiver.receive():
                if rank == 1:
                    os.kill(os.getpid(), signal.SIGKILL)

        failure = failure_of(take)
        assert receiver.version is None
        assert sum(map(len, reshard.TensorReceiver(address).receive())) == 16
        return failure

    trainers, engines = run(Job(trainer, 2), Job(engine, 2, distributed=False), seconds=60)
    assert engines[1] is None
    assert_all([trainers, engines[:1]], "PeerError", "engine rank 1")


def test_a_frozen_rank_is_named_at_the_deadline(address):
    def engine(rank):
        sink = Columns(rank, 2)
        receiver = reshard.Receiver(sink, address, rank=rank, world_size=2, options=reshard.Options(timeout=20))
        receiver.connect()
        if rank == 1:
            time.sleep(4)
        failure = failure_of(receiver.receive)
        assert sink.is_untouched()
        return failure

    jobs = run(failing_trainer(address, options=BRIEF), Job(engine, 2, distributed=False))
    assert_all(jobs, "PeerError", "no answer from engine rank 1 within 2 s")


def test_an_engine_that_began_to_wait_first_learns_which_trainer_rank_is_late(address):
    options = reshard.Options(timeout=4)

    def trainer(rank):
        sender = reshard.Sender(Rows(rank, 2), address, options=options)
        sender.connect()
        time.sleep(7 if rank == 1 else 0.5)
        return failure_of(lambda: sender.send(1))

    jobs = run(Job(trainer, 2), failing_engine(address, 1, options=options))
    assert_all(jobs, "PeerError", "no answer from trainer rank 1 within 4 s")


def test_an_engine_can_wait_again_and_hears_of_the_close(address, tmp_path):
    def trainer(rank):
        with reshard.Sender(Rows(), address) as sender:
            sender.connect()
            while not (tmp_path / "waited").exists():
                time.sleep(0.01)
            sender.send(1)

    def engine(rank):
        receiver = reshard.Receiver(Columns(), address, options=BRIEF)
        assert "began no update within 2 s" in failure_of(receiver.receive)
        (tmp_path / "waited").touch()
        assert receiver.receive().connect == 0
        assert failure_of(receiver.receive) == "PeerError: trainer rank 0 has closed the connection"
        assert receiver.version == 1

    run(Job(trainer), Job(engine))


def test_a_failing_replica_does_not_stop_the_other(address):
    def both(rank):
        sinks = [Columns(), Columns()]
        sinks[0].commit = mock.Mock(side_effect=reshard.InputError("no"))
        sender = reshard.Sender(Rows(), address, replicas=2)
        receivers = [reshard.Receiver(sink, address, replica=replica) for replica, sink in enumerate(sinks)]
        assert failure_of(lambda: sender.send(1)) == "InputError: replica 0: target rank 0: no"
        assert failure_of(receivers[0].receive) == "InputError: target rank 0: no"
        assert receivers[1].receive().version == 1
        assert sinks[1].holds(1)

    run(Job(both, distributed=False))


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


@pytest.mark.parametrize(
    ("make", "phrase"),
    [
        (lambda: reshard.Sender(Rows(), "localhost"), 'must be "host:port"'),
        (lambda: reshard.Sender(Rows(), "tcp://localhost:1"), 'must be "host:port"'),
        (lambda: reshard.Sender(Rows(), "localhost:70000"), 'must be "host:port"'),
        (lambda: reshard.Sender({}, "localhost:0"), "not a dict"),
        (lambda: reshard.Sender(Rows(), "localhost:0", rank=1), "both rank and world_size"),
        (lambda: reshard.Sender(Rows(), "localhost:0", replicas=0), "replicas must be a whole number"),
        (lambda: reshard.Sender(Rows(), "localhost:0").send(1.5), "version must be a whole number"),
        (lambda: reshard.Receiver(Columns(), "localhost:1", rank=2, world_size=2), "from 0 to 1, not 2"),
        (lambda: reshard.Receiver(Columns(), "localhost:0"), "has no port"),
        (lambda: reshard.Receiver(Rows(), "localhost:1"), "not a Rows"),
        (lambda: reshard.TensorReceiver("localhost:1", dtype=torch.int8), "not torch.int8"),
        (lambda: reshard.Options(timeout=float("nan")), "not nan"),
        (lambda: reshard.Options(transport="mpi"), "not 'mpi'"),
        (lambda: reshard.Options(only="w"), "not 'w'"),
        (lambda: reshard.Options(bucket_bytes=1), "from 64"),
    ],
)
def test_bad_arguments(make, phrase):
    assert_all(run(Job(lambda rank: failure_of(make), distributed=False)), "InputError", phrase)
