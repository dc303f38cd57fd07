"""Transports, replicas, and sending in the background, with a source and a sink of our own."""

import gc
import os
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch

import reshard
from jobs import Job, run
from toys import SHAPE, Columns, Rows, alone, failure_of, module, weights


def trainer_of(address, ranks, versions=(5, 6, 7), **settings):
    def trainer(rank):
        with reshard.Sender(Rows(rank, ranks), address, **settings) as sender:
            return [sender.send(version) for version in versions]

    return Job(trainer, ranks)


def engine_of(address, ranks, versions=(5, 6, 7), **settings):
    def engine(rank):
        sink = Columns(rank, ranks)
        with reshard.Receiver(sink, address, rank=rank, world_size=ranks, **settings) as receiver:
            assert receiver.version is None
            reports = []
            for version in versions:
                reports.append(receiver.receive())
                assert sink.holds(version)
                assert receiver.version == version
            uses_network = bool(receiver._link._session.network_peers())
        assert sink.calls == [f"{call} {version}" for version in versions for call in ("begin", "commit")]
        return reports, uses_network

    return Job(engine, ranks, distributed=False)


@pytest.mark.parametrize("transport", ["automatic", "shared_memory", "network"])
def test_each_transport_moves_just_the_engines_bytes(transport, address):
    options = reshard.Options(transport=transport, bucket_bytes=128)
    trainers, engines = run(trainer_of(address, 3, options=options), engine_of(address, 2))
    assert [uses_network for _, uses_network in engines] == [transport == "network"] * 2
    sent = [reports[-1] for reports in trainers]
    assert sum(report.bytes_sent for report in sent) == sum(reports[-1].bytes_received for reports, _ in engines)
    assert all(report.buckets_sent > 16 and report.stream > 0 and report.connect == 0 for report in sent)
    assert all(reports[0].connect > 0 for reports in trainers)


def test_the_network_reaches_the_rank_on_another_host(address):
    def engine(rank):
        del os.environ["GLOO_SOCKET_IFNAME"]
        if rank == 1:
            # The C++ side tells hosts apart by user too, and this is the only such difference that a test can make.
            os.setresuid(65534, 0, 0)
        result = engine_of(address, 2).function(rank)
        if rank == 1:
            os._exit(0 if result[1] else 2)
        return result

    if os.getuid() != 0:
        pytest.skip("only root can run a rank as another user")
    _, engines = run(trainer_of(address, 2), Job(engine, 2, distributed=False))
    assert not engines[0][1]


def test_default_process_group_is_left_alone(address):
    def trainer(rank):
        world = torch.distributed.group.WORLD
        operations = world._get_sequence_number_for_group()
        with reshard.Sender(Rows(rank, 2), address, options=reshard.Options(transport="network")) as sender:
            sender.send(5)
        assert world._get_sequence_number_for_group() == operations
        assert torch.distributed.get_pg_count() == 1
        torch.distributed.barrier()
        assert world._get_sequence_number_for_group() > operations

    run(Job(trainer, 2), engine_of(address, 1, [5]))


def test_one_trainer_feeds_replicas_of_different_sizes(address):
    engines = [engine_of(address, ranks, replica=replica) for replica, ranks in enumerate([2, 1, 3])]
    trainers, *_ = run(trainer_of(address, 2, replicas=3), *engines)
    assert sum(reports[-1].bytes_sent for reports in trainers) >= 3 * 4 * SHAPE[0] * SHAPE[1]


def test_ranks_need_no_process_group(address):
    def trainer(rank):
        with reshard.Sender(Rows(rank, 2), address, rank=rank, world_size=2) as sender:
            sender.connect()
            assert sender.send(5).connect == 0

    run(Job(trainer, 2, distributed=False), engine_of(address, 1, [5]))


def test_port_0_is_chosen_for_all_ranks():
    def both(rank):
        sink = Columns(rank, 2)
        sender = reshard.Sender(Rows(rank, 2), "localhost:0")
        # Another name for the same host.
        address = sender.address.replace("localhost", "127.0.0.1")
        receiver = reshard.Receiver(sink, address, rank=rank, world_size=2)
        sender.send(1)
        assert receiver.receive().version == 1
        assert sink.holds(1)
        return sender.address

    ((first, second),) = run(Job(both, 2))
    assert first == second != "localhost:0"


def test_handle_says_when_the_weights_may_change(address):
    def both(rank):
        source, sink = Rows(), Columns()
        may_commit = threading.Event()
        sink.commit = lambda version: may_commit.wait()
        sender = reshard.Sender(source, address)
        sending = sender.send(1, blocking=False)
        assert not sending.wait_released(0.2)
        assert source.calls == ["acquire 1"]

        engine = threading.Thread(target=lambda: reshard.Receiver(sink, address).receive())
        engine.start()
        assert sending.wait_released()
        assert source.calls == ["acquire 1", "release"]
        assert not sending.done()
        may_commit.set()
        assert sending.result().version == 1
        engine.join()
        assert sink.holds(1)

    run(Job(both, distributed=False))


def test_weights_are_released_after_the_slowest_replica(address):
    def both(rank):
        source, sinks = Rows(), [Columns(), Columns()]
        may_begin = threading.Event()
        sinks[1].begin = lambda version: may_begin.wait() and [sinks[1].tensor]
        sender = reshard.Sender(source, address, replicas=2)
        receivers = [reshard.Receiver(sink, address, replica=replica) for replica, sink in enumerate(sinks)]
        sending = sender.send(1, blocking=False)
        receivers[0].receive()
        assert not sending.wait_released(0.1)
        may_begin.set()
        sending.result()
        assert source.calls == ["acquire 1", "release"]
        assert all(sink.holds(1) for sink in sinks)

    run(Job(both, distributed=False))


@pytest.mark.parametrize("mover", ["engine", "trainer"])
def test_an_engine_on_a_thread_of_its_own_is_not_written_while_it_generates(mover, address):
    def both(rank):
        sink = Columns()
        sender, receiver = reshard.Sender(Rows(), address), reshard.Receiver(sink, address)
        has_received = threading.Event()
        seen = []

        def engine():
            for _ in range(3):
                version = receiver.receive().version
                has_received.set()
                time.sleep(0.1)
                seen.append(sink.holds(version) and version)

        def trainer():
            for version in 1, 2, 3:
                sender.send(version)
                has_received.wait()

        thread = threading.Thread(target=engine if mover == "engine" else trainer)
        thread.start()
        trainer() if mover == "engine" else engine()
        thread.join()
        assert seen == [1, 2, 3]

    run(Job(both, distributed=False), seconds=30)


def test_both_sides_are_made_on_one_thread_and_used_on_another(address):
    def both(rank):
        sender, receiver = reshard.Sender(Rows(), address), reshard.Receiver(Columns(), address)
        with ThreadPoolExecutor(1) as pool:
            for version in range(2):
                pool.submit(sender.send, version).result()
                assert pool.submit(receiver.receive).result().version == version

    run(Job(both, distributed=False), seconds=30)


def test_close_finishes_an_update_that_another_thread_waits_for(address):
    def both(rank):
        sink = Columns()
        sender = reshard.Sender(Rows(), address)
        with ThreadPoolExecutor() as pool:
            report = pool.submit(sender.send(1, blocking=False).result)
            time.sleep(0.1)
            pool.submit(lambda: time.sleep(0.2) or reshard.Receiver(sink, address, options=brief).receive())
            sender.close()
            assert report.result().version == 1
        assert sink.holds(1)

    brief = reshard.Options(timeout=10)
    run(Job(both, distributed=False), seconds=30)


def test_failure_of_an_update_that_nobody_waited_for_is_raised_by_the_next(address):
    def both(rank):
        sink = Columns()
        sender, _receiver = reshard.Sender(Rows(), address), reshard.Receiver(sink, address)
        with mock.patch.object(sink, "commit", side_effect=OSError("no room")):
            sender.send(1, blocking=False).wait_released()
            assert "OSError: no room" in failure_of(lambda: sender.send(2))
        sender.send(2)
        assert sink.holds(2)

    run(Job(both, distributed=False))


def test_other_threads_run_while_bytes_move(address):
    def both(rank):
        moving = threading.Event()
        big = torch.ones(32 << 20)
        engine = module(w=torch.zeros_like(big))
        seen = set()

        def watch():
            while not moving.is_set():
                seen.add((engine.w[0].item(), engine.w[-1].item()))
                time.sleep(0)

        sender, _receiver = reshard.Sender(module(w=big), address), reshard.Receiver(engine, address)
        sender.connect()
        watcher = threading.Thread(target=watch)
        watcher.start()
        # Half an update can be seen only without the GIL.
        for version in range(2, 200):
            big.fill_(version)
            sender.send(version)
            if any(first > last for first, last in seen.copy()):
                break
        moving.set()
        watcher.join()
        assert any(first > last for first, last in seen)

    run(Job(both, distributed=False))


def test_only_a_subset_set_on_the_engines_side(address):
    def both(rank):
        trainer, engine = module(a=weights(1), b=weights(2)), module(a=weights(3), b=weights(4))
        sender = reshard.Sender(trainer, address)
        _receiver = reshard.Receiver(engine, address, options=reshard.Options(only=["b"]))
        sender.send(1)
        assert torch.equal(engine.a, weights(3))
        assert torch.equal(engine.b, weights(2))

    run(Job(both, distributed=False))


def test_nothing_is_kept_alive_or_left_open(address):
    def count():
        return len(list(Path("/proc/self/fd").iterdir())), threading.active_count()

    def once():
        trainer = module(w=weights(1))
        with reshard.Sender(trainer, address, options=reshard.Options(transport="network")) as sender:
            engine = threading.Thread(target=lambda: reshard.Receiver(Columns(), address).receive())
            engine.start()
            sender.send(1)
            engine.join()
            # An offloaded tensor must be free to go.
            storage = weakref.ref(trainer.w.untyped_storage())
            trainer.w.data = trainer.w.clone()
            assert storage() is None

    def both(rank):
        counts = []
        for _ in range(4):
            once()
            gc.collect()
            counts.append(count())
        # PyTorch's store closes its side of a socket a little later.
        assert counts[-1][0] <= counts[0][0] + 2, counts
        assert counts[-1][1] <= counts[0][1] + 1, counts

    run(Job(both, distributed=False))


@pytest.mark.parametrize("transport", ["shared_memory", "network"])
def test_deltas_send_only_what_has_changed(address, transport):
    def step(version):
        tensor = torch.randn(200, 1000, generator=torch.Generator().manual_seed(0))
        tensor.view(-1)[: 2000 * version : 10] += version
        return tensor

    def trainer(rank):
        model = module(w=step(0))
        with reshard.Sender(model, address, options=reshard.Options(delta=True, transport=transport)) as sender:
            sent = []
            for version in range(3):
                model.w.copy_(step(version))
                sent.append(sender.send(version).bytes_sent)
        assert sent == [400_000, 200 * 3, 400 * 3]

    def engine(rank):
        model = module(w=torch.zeros(200, 1000, dtype=torch.bfloat16))
        receiver = reshard.Receiver(model, address)
        for version in range(3):
            model.w.zero_()
            receiver.receive()
            assert torch.equal(model.w, step(version).bfloat16())

    run(Job(trainer, distributed=False), Job(engine, distributed=False))


@pytest.mark.parametrize("way", ["send", "background send", "receive", "swap", "groups"])
def test_an_engine_within_autocast_computes_with_the_new_weights(way):
    def test():
        trainer, engine, ones = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4), torch.ones(4)
        with ThreadPoolExecutor(1) as other:
            sender = other.submit(reshard.Sender, trainer, "127.0.0.1:0").result()
            if "send" in way:
                sender = reshard.Sender(trainer, "127.0.0.1:0")
            if way == "groups":
                receiver = reshard.TensorReceiver(sender.address)
            else:
                receiver = reshard.Receiver(engine, sender.address, staged=way == "swap")
            with torch.autocast("cpu"):
                old = engine(ones)
                if way == "send":
                    sender.send(1)
                elif way == "background send":
                    sender.send(1, blocking=False).result()
                else:
                    other.submit(sender.send, 1)
                    for group in receiver.receive() if way == "groups" else ():
                        engine.load_state_dict(dict(group), strict=False)
                    if way != "groups":
                        receiver.receive()
                if way == "swap":
                    assert engine(ones).equal(old)
                    receiver.swap()
                assert engine(ones).equal(trainer(ones)) and not engine(ones).equal(old)

    alone(test)


def test_an_engine_on_another_thread_cannot_overwrite_the_trainer(address):
    def test():
        trainer, engine = module(a=torch.ones(8), b=torch.full((8,), 2.0)), module(a=torch.zeros(8), b=torch.zeros(8))
        with reshard.Sender(trainer, address) as sender, ThreadPoolExecutor(1) as pool:
            receiver = pool.submit(reshard.Receiver, engine, address).result()
            engine.a.data = trainer.a.data  # The same tensor may be shared.
            received = pool.submit(receiver.receive)
            assert sender.send(1).version == received.result().version
            engine.a.data, engine.b.data = torch.zeros(8), trainer.a.data
            received = pool.submit(failure_of, receiver.receive)
            assert "share memory" in failure_of(lambda: sender.send(2))
            assert "share memory" in received.result()
        assert trainer.a.tolist() == [1] * 8

    alone(test)
