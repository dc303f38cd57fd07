"""Updates that go into host memory first, and are swapped in."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from unittest import mock

import pytest
import torch

import reshard
from jobs import Job, assert_same_bits, run
from models import build
from toys import SHAPE, Columns, Rows, alone, failure_of, module, weights


def test_the_engine_is_left_alone_until_the_swap(address):
    def trainer(rank):
        with reshard.Sender(Rows(rank, 3), address) as sender:
            for version in 1, 2:
                sender.send(version)

    def engine(rank):
        sink = Columns(rank, 2)
        receiver = reshard.Receiver(sink, address, rank=rank, world_size=2, staged=True)
        with ThreadPoolExecutor(1) as background:
            for version in 1, 2:
                assert background.submit(receiver.receive).result().pause == 0
                assert sink.holds(1) if version == 2 else sink.is_untouched()
                assert (receiver.version, receiver.staged_version) == (version - 1 or None, version)
                assert not sink.calls
                assert f"version 7 is not staged; version {version} is" in failure_of(lambda: receiver.swap(7))
                report = receiver.swap()
                assert report.version == receiver.version == version
                assert report.pause > 0
                assert sink.holds(version)
                assert "no version is staged" in failure_of(receiver.swap)
                assert sink.calls == [f"begin {version}", f"commit {version}"]
                sink.calls.clear()

    run(Job(trainer, 3), Job(engine, 2, distributed=False))


def test_a_model_made_in_inference_mode_is_swapped(address):
    def both():
        trainer = build("mixtral")
        with torch.inference_mode():
            engine = build("mixtral", 1)
        sender, receiver = reshard.Sender(trainer, address), reshard.Receiver(engine, address, staged=True)
        sender.send(1)
        receiver.receive()
        receiver.swap(1)
        assert_same_bits(engine.state_dict(), trainer.state_dict())

    alone(both)


@pytest.mark.parametrize("meanwhile", ["nothing", "overwritten", "moved", "hidden"])
def test_with_deltas_a_swap_writes_only_what_differs(meanwhile, address):
    def both():
        trainer, engine = module(w=torch.randn(100, 100)), module(w=torch.zeros(100, 100))
        sender = reshard.Sender(trainer, address, options=reshard.Options(delta=True))
        receiver = reshard.Receiver(engine, address, staged=True)
        for version in 1, 2:
            trainer.w.data[version] += 1
            hidden = mock.patch.object(receiver._sink, "weights", side_effect=NotImplementedError)
            with hidden if meanwhile == "hidden" else nullcontext():
                sender.send(version)
            receiver.receive()
            if version == 2:
                assert not torch.equal(engine.w, trainer.w)
                engine.w.data[-1] = 7  # If that is not repaired, it was not written.
                if meanwhile in ("moved", "overwritten"):
                    engine.w.data = engine.w.data.clone() if meanwhile == "moved" else engine.w.data.zero_()
            receiver.swap()
        assert torch.equal(engine.w[:-1], trainer.w[:-1])
        assert torch.equal(engine.w[-1], torch.full([100], 7.0) if meanwhile == "nothing" else trainer.w[-1])

    alone(both)


def test_a_death_while_staging_leaves_the_version_whole_and_nothing_to_swap(address):
    def trainer(rank):
        source = Rows()
        sender = reshard.Sender(source, address)
        sender.send(1)
        sender.send(2)
        source.release = lambda: os.kill(os.getpid(), signal.SIGKILL)
        sender.send(3)

    def engine(rank):
        sink = Columns()
        receiver = reshard.Receiver(sink, address, staged=True)
        receiver.receive()
        receiver.swap()
        receiver.receive()
        assert "trainer rank 0 is gone" in failure_of(receiver.receive)
        assert "no version is staged" in failure_of(receiver.swap)
        assert receiver.version == 1
        assert sink.holds(1)
        assert sink.calls == ["begin 1", "commit 1"]

    run(Job(trainer, distributed=False), Job(engine, distributed=False))


class Fused(reshard.Sink):
    """The columns of "a" and "b" side by side and a row of padding, then "c" in place, then "d" and "e" whole."""

    def __init__(self, lends=False):
        self.fused, self.c = torch.full((SHAPE[0] + 1, 2 * SHAPE[1]), -1.0), torch.full(SHAPE, -1.0)
        self.lent = torch.empty(1 << 16, dtype=torch.uint8)[64:] if lends else None
        self.groups = []
        self.described = 0

    def describe(self, offer):
        self.described += 1
        box, strides = tuple(map(range, SHAPE)), self.fused.stride()
        pieces = [reshard.Piece(name, SHAPE, box, at * SHAPE[1], strides) for at, name in enumerate("ab")]
        padding = range(2 * SHAPE[0] * SHAPE[1], self.fused.numel())
        return [
            reshard.Buffer("ab", torch.float32, tuple(self.fused.shape), pieces, [padding]),
            reshard.Buffer.holding("c", SHAPE, torch.float32),
            *(reshard.Buffer.holding(name, SHAPE, torch.float32, delivery="tensors") for name in "de"),
        ]

    def begin(self, version):
        self.groups = []
        return [self.fused, self.c]

    def take(self, group):
        assert self.lent is None or group.flat.data_ptr() == self.lent.data_ptr()
        self.groups.append({name: tensor.clone() for name, tensor in group})
        group[0][1].t_().zero_()  # As a careless loader might.

    def memory_for_groups(self, size):
        return None if self.lent is None else self.lent[:size]


def five_tensors(version):
    return module(**{name: weights(5 * version + index) for index, name in enumerate("abcde")})


@pytest.mark.parametrize("lends", [False, True])
@pytest.mark.parametrize("only", [None, ["b", "e"], ["c"], ["d", "e"]])
def test_a_swap_does_what_a_direct_update_does(only, lends):
    def both():
        sinks = [Fused(lends), Fused(lends)]
        trainer = five_tensors(0)
        sender = reshard.Sender(trainer, "127.0.0.1:0", replicas=2, options=reshard.Options(only=only, group_bytes=1))
        _direct = reshard.Receiver(sinks[0], sender.address)
        staged = reshard.Receiver(sinks[1], sender.address, replica=1, staged=True)
        for version in 1, 2:
            trainer.load_state_dict(five_tensors(version).state_dict())
            sender.send(version)
            staged.receive()
            staged.swap()
            assert torch.equal(sinks[1].fused, sinks[0].fused)
            assert torch.equal(sinks[1].c, sinks[0].c)
            assert len(sinks[0].groups) == len({"d", "e"} & set(only or "de"))
            for got, wanted in zip(sinks[1].groups, sinks[0].groups, strict=True):
                assert_same_bits(got, wanted)

    alone(both)


def test_a_serving_engine_is_not_described_again_for_a_restarted_trainer(address):
    def both():
        sink = Fused()
        receiver = reshard.Receiver(sink, address, staged=True)
        for version in 1, 2:
            with reshard.Sender(five_tensors(version), address) as sender:
                sender.send(version)
                receiver.receive()
            receiver.swap()
            assert torch.equal(sink.c, weights(5 * version + 2))
        assert sink.described == 1

    alone(both)


def test_a_swap_that_fails(address):
    def both():
        sink = Columns()
        sender, receiver = reshard.Sender(Rows(), address), reshard.Receiver(sink, address, staged=True)
        for version in 1, 2:
            sender.send(version)
            assert "no version is staged" in failure_of(receiver.swap)
            receiver.receive()
            with mock.patch.object(sink, "begin", return_value=[sink.tensor.to("meta")]):
                assert "w.T is on the device meta" in failure_of(receiver.swap)
            assert (sink.calls[-1], receiver.version) == ("abort untouched", version - 1 or None)
            if version == 1:
                receiver.swap()
        with mock.patch.object(sink, "commit", side_effect=KeyError), pytest.raises(KeyError):
            receiver.swap()
        assert (sink.calls[-1], receiver.version, receiver.staged_version) == ("abort incomplete", None, None)

    alone(both)


def test_the_next_update_waits_for_a_swap(address):
    def both():
        sink = Columns()
        sender, receiver = reshard.Sender(Rows(), address), reshard.Receiver(sink, address, staged=True)
        sender.send(1)
        receiver.receive()
        has_begun, may_go_on = threading.Event(), threading.Event()
        sink.begin = lambda version: has_begun.set() or (may_go_on.wait() and [sink.tensor])
        with ThreadPoolExecutor(1) as engine:
            swap = engine.submit(receiver.swap)
            has_begun.wait()
            assert not sender.send(2, blocking=False).wait_released(0.2)
            may_go_on.set()
            assert swap.result().version == 1
        assert receiver.receive().version == 2
        assert sink.holds(1)

    alone(both)
