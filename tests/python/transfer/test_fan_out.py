"""Replicas that share a connection, and still fail alone."""

import logging
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from unittest import mock

import pytest
import torch

import reshard
from jobs import Job, assert_same_bits, run
from quantised import quantise_model
from reshard._transfer import callbacks, fanout, membership
from test_fp8 import InBlocks
from toys import SHAPE, Columns, Rows, alone, failure_of, module, part, until, weights

MODEL_BYTES = SHAPE[0] * SHAPE[1] * 4


def fanning(**given):
    return reshard.Options(**{"fan_out": True, "transport": "network", "bucket_bytes": 512} | given)


def copies_in(report):
    """How often the trainer has sent the model, give or take the buckets' padding."""
    return round(report.bytes_sent / MODEL_BYTES)


@contextmanager
def replicas_of(source, models, staged=(), **given):
    """A sender, and a receiver for each of `models`. The function sends while they receive, and gives all outcomes."""

    def outcome_of(action):
        try:
            return action()
        except reshard.Error as error:
            return error

    def update(version, replicas=None):
        received = [pool.submit(outcome_of, receivers[replica].receive) for replica in replicas or range(len(models))]
        sent = outcome_of(lambda: sender.send(version, replicas=replicas))
        return sent, [future.result() for future in received]

    def receiver_of(replica):
        return reshard.Receiver(models[replica], sender.address, replica=replica, staged=replica in staged)

    with ExitStack() as stack:
        pool = stack.enter_context(ThreadPoolExecutor(len(models)))
        sender = reshard.Sender(source, "127.0.0.1:0", replicas=len(models), options=fanning(**given))
        stack.enter_context(sender)
        # Those of the sender's own thread would be driven by it.
        receivers = [stack.enter_context(one) for one in pool.map(receiver_of, range(len(models)))]
        yield update, receivers


def fan_outs_of(receivers):
    return [receiver._link.fan_out and receiver._link.fan_out.replicas for receiver in receivers]


@pytest.mark.parametrize("delta", [False, True])
def test_the_trainer_sends_once_to_replicas_on_three_hosts(delta, address):
    if os.getuid() != 0:
        pytest.skip("only root can run a rank as another user")

    def trainer(rank):
        model = module(w=weights(0))
        with reshard.Sender(model, address, replicas=3, options=fanning(transport="automatic", delta=delta)) as sender:
            reports = [sender.send(1)]
            model.w[5] = weights(1)[5]
            return [*reports, sender.send(2)]

    def engine(process):
        replica, rank = divmod(process, 2)
        os.setresuid(60000 + replica, 0, 0)  # C++ tells hosts apart by user too.
        sink = Columns(rank, 2)
        receiver = reshard.Receiver(sink, address, rank=rank, world_size=2, replica=replica)
        first = receiver.receive()
        assert sink.holds(0)
        second = receiver.receive()
        wanted = weights(0)
        wanted[5] = weights(1)[5]
        assert torch.equal(sink.tensor[:-1], wanted.T[sink.columns.start : sink.columns.stop])
        return first, second

    [(first, second)], engines = run(Job(trainer), Job(engine, 6, distributed=False))
    assert (first.replicas, copies_in(first), second.connect) == ((0, 1, 2), 1, 0)
    assert (second.bytes_sent < first.bytes_sent / 4) == delta
    assert [(one.replicas, one.digest) for _, one in engines] == [((n // 2,), second.digest) for n in range(6)]
    assert [one.bytes_sent > 0 for one, _ in engines] == [True] * 4 + [False] * 2


def test_only_replicas_that_are_alike_share_a_connection():
    def test():
        types = [torch.float32, torch.bfloat16, torch.float32, torch.bfloat16, torch.float16, *[torch.float32] * 2]
        models = [module(w=torch.zeros(SHAPE, dtype=dtype)) for dtype in types]
        with replicas_of(Rows(), models, staged=(5, 6), transport="automatic") as (update, receivers):
            sent, received = update(1)
            assert fan_outs_of(receivers) == [(0, 2), (1, 3), (0, 2), (1, 3), None, (5, 6), (5, 6)]
            assert sent.replicas == tuple(range(7))
            assert sent.bytes_sent == sum(report.bytes_received for report in received)
            assert [receiver.version for receiver in receivers] == [1] * 5 + [None] * 2
            for receiver in receivers[5:]:
                receiver.swap(1)
        assert all(model.w.equal(weights(1).to(model.w.dtype)) for model in models)

    alone(test)


def test_a_replica_that_lacks_a_tensor_is_refused_though_the_others_have_it():
    def test():
        models = [module(a=weights(0), b=weights(0)), module(a=weights(0)), module(a=weights(0), b=weights(0))]
        with replicas_of(module(a=weights(1), b=weights(2)), models) as (update, _):
            sent, received = update(1)
        assert str(sent) == f"replica 1: {received[1]}" == "replica 1: unused, as the target has no place for it: b"
        assert sent.report.replicas == (0, 2)
        assert models[1].a.equal(weights(0))

    alone(test)


@pytest.mark.parametrize("delta", [False, True])
def test_replicas_at_different_versions_get_what_they_need(delta):
    def test():
        sinks = [Columns() for _ in range(3)]
        with replicas_of(Rows(), sinks, delta=delta) as (update, receivers):
            steps = [(0, 1, 2), (0, 2), (0, 2), (1,), (0, 2), (0, 1, 2), (2,), (2,), (1, 2), (0, 1, 2)]
            held, connects = [None] * 3, []
            for version, chosen in enumerate(steps):
                sinks[chosen[0]].tensor.fill_(-1)  # It has slept.
                sent, _ = update(version, chosen)
                assert sent.replicas == chosen
                connects.append(sent.connect > 0)
                held = [version if replica in chosen else old for replica, old in enumerate(held)]
                assert [receiver.audit().version for receiver in receivers] == held
                assert all(map(Columns.holds, sinks, held))
        assert connects == [True, True, False, True, False, True, True, False, True, True]

    alone(test)


def test_no_two_fan_outs_have_one_group_id():
    def test():
        with replicas_of(Rows(), [Columns() for _ in range(4)]) as (update, receivers):
            group_ids = set()
            for chosen in (0, 1, 2, 3), (0, 1), (2, 3), (0, 1, 2, 3):
                update(1, chosen)
                group_ids.add(receivers[chosen[0]]._link.fan_out.group_id)
        assert len(group_ids) == 4

    alone(test)


def test_frozen_tensors_are_sent_again_if_one_replica_has_lost_them():
    def test():
        source, sinks = Rows(), [Columns(), Columns()]
        source.frozen = lambda: {"w"}
        with replicas_of(source, sinks) as (update, _):
            assert [update(1)[0].bytes_sent > 0 for _ in range(2)] == [True, False]
            sinks[1].tensor.fill_(-1)
            update(1)
        assert (sinks[0].holds(1), sinks[1].holds(1)) == (True, True)

    alone(test)


def test_blocks_that_straddle_the_trainers_ranks_are_quantised_for_all(address):
    name, shape = "model.layers.0.mlp.up_proj.weight", (300, 128)
    whole = torch.randn(shape, generator=torch.Generator().manual_seed(0)).bfloat16()

    def trainer(rank):
        source, rows = Rows(), part(shape[0], rank, 2)
        source.describe = lambda: [reshard.Buffer.holding(name, shape, whole.dtype, (rows, range(shape[1])))]
        source.acquire, source.release = lambda version: [whole[rows.start : rows.stop]], lambda: None
        with reshard.Sender(source, address, replicas=2, options=fanning()) as sender:
            sender.send(1)
            assert sender._links[0].fan_out.replicas == (0, 1)

    def engine(replica):
        sink = InBlocks()
        reshard.Receiver(sink, address, replica=replica).receive()
        assert_same_bits(sink.tensors, quantise_model({name: whole}, False))

    run(Job(trainer, 2), Job(engine, 2, distributed=False))


def test_a_connection_that_is_replaced_leaves_nothing_open():
    def test():
        counts = []
        with replicas_of(Rows(), [Columns() for _ in range(3)], transport="automatic") as (update, _):
            for _ in range(4):
                for chosen in (0, 1), (2,), (0,), (0, 1, 2):
                    update(1, chosen)
                counts.append(len(os.listdir("/proc/self/fd")))
        assert len(set(counts)) == 1, counts

    alone(test)


@pytest.mark.parametrize("method", ["begin", "commit"])
def test_a_sink_that_throws_fails_its_own_replica_alone(method):
    def test():
        source, sinks = Rows(), [Columns() for _ in range(3)]
        with replicas_of(source, sinks) as (update, receivers):
            update(1)
            with mock.patch.object(sinks[1], method, side_effect=KeyError("lost")) as faulty:
                sent, received = update(2)
            assert faulty.call_count == 1
            assert (type(sent), str(sent)) == (reshard.SystemError, "replica 1: engine rank 0: KeyError: 'lost'")
            assert isinstance(received[1].__cause__, KeyError)
            assert (sent.report.replicas, fan_outs_of(receivers)[::2]) == ((0, 2), [(0, 2)] * 2)
            assert [receiver.version for receiver in receivers] == [2, 1 if method == "begin" else None, 2]
            # The source overwrites its weights when they are released.
            assert (sinks[0].holds(2), sinks[2].holds(2), source.calls[2:]) == (True, True, ["acquire 2", "release"])
            assert update(3)[0].replicas == (0, 1, 2)

    alone(test)


def test_a_source_that_throws_fails_all_and_the_connection_stays():
    def test():
        source, sinks = Rows(), [Columns(), Columns()]
        with replicas_of(source, sinks) as (update, receivers):
            update(1)
            with mock.patch.object(source, "acquire", side_effect=KeyError("lost")):
                sent, received = update(2)
            assert str(sent) == "replicas 0, 1: trainer rank 0: KeyError: 'lost'"
            assert all(isinstance(error, reshard.SystemError) for error in received)
            assert [receiver.version for receiver in receivers] == [1, 1]
            assert update(3)[0].connect == 0

    alone(test)


def test_replicas_go_alone_after_a_failure_that_is_nobodys():
    def test():
        sinks = [Columns(), Columns()]
        unreachable = mock.patch.object(fanout.FanOutGroup, "_on_join", side_effect=reshard.PeerError("no route"))
        with replicas_of(Rows(), sinks) as (update, receivers):
            with unreachable, mock.patch.object(logging.getLogger("reshard"), "warning") as warning:
                assert update(1)[0].replicas == (0, 1)
            assert "no route" in warning.call_args.args
            assert (fan_outs_of(receivers), sinks[0].holds(1), sinks[1].holds(1)) == ([None] * 2, True, True)
            update(2)
            assert fan_outs_of(receivers) == [(0, 1)] * 2

    alone(test)


def test_an_update_of_some_tensors_does_not_fan_out():
    def test():
        models = [module(a=weights(0), b=weights(0)) for _ in range(2)]
        with replicas_of(module(a=weights(1), b=weights(2)), models, only=["b"]) as (update, receivers):
            assert update(1)[0].replicas == (0, 1)
            assert fan_outs_of(receivers) == [None] * 2

    alone(test)


def test_reports_and_audits_number_ranks_as_their_replicas_do():
    def test():
        sinks = [Columns(), Columns()]
        sinks[1].commit = lambda version: time.sleep(1.5)
        with replicas_of(Rows(), sinks) as (update, receivers):
            sent, received = update(1)
            assert {report.slowest for report in (sent, *received)} == {"engine rank 0 of replica 1"}
            assert received[0].metrics()["reshard/slowest_replica"] == 1
            sinks[1].tensor[3, 3] += 1
            assert "on target rank 0 of replica 1:" in failure_of(receivers[1].audit)
            assert receivers[0].audit().version == 1

    alone(test)


def test_the_time_that_a_failed_try_took_is_reported():
    def fail_slowly(version):
        time.sleep(0.5)
        raise OSError

    def test():
        sinks = [Columns(), Columns()]
        with replicas_of(Rows(), sinks) as (update, _):
            update(1)
            sinks[1].commit = fail_slowly
            sent, received = update(2)
        assert all(min(report.connect, report.pause) >= 0.5 for report in (sent.report, received[0]))

    alone(test)


def test_a_replica_whose_driver_gives_up_does_not_hold_the_others():
    def test():
        sinks = [Columns() for _ in range(3)]
        with (
            reshard.Sender(Rows(), "127.0.0.1:0", replicas=3, options=fanning()) as sender,
            ThreadPoolExecutor() as pool,
        ):
            receivers = list(pool.map(lambda n: reshard.Receiver(sinks[n], sender.address, replica=n), range(3)))
            connected = [pool.submit(receiver.connect) for receiver in receivers]
            sender.connect()
            assert [future.result() for future in connected] == [None] * 3
            received = [pool.submit(receiver.receive) for receiver in receivers[:2]]
            sending = sender.start(1, range(3))
            until(lambda: sinks[0].calls)
            sender.interrupt(2)
            assert [future.result().version for future in received] == [1, 1]
            assert failure_of(sending.result) == "PeerError: replica 2: trainer rank 0 was interrupted"

    alone(test)


@pytest.mark.parametrize("driver", [0, 1])
def test_one_trainer_rank_cancels_the_wait_for_a_replica_that_has_not_come(driver, address, tmp_path):
    def trainer(rank):
        with reshard.Sender(Rows(rank, 3), address, replicas=3, options=fanning()) as sender:
            if rank == driver:
                sender.interrupt(2)
            with pytest.raises(reshard.PeerError, match=r"^replica 2: .* was interrupted$") as caught:
                sender.send(1)
            assert caught.value.report.replicas == (0, 1)
            (tmp_path / f"may come {rank}").touch()
            sender.send(2, replicas=range(3))

    def engine(replica):
        until(lambda: replica < 2 or len(list(tmp_path.glob("may come*"))) == 3)
        receiver = reshard.Receiver(Columns(), address, replica=replica)
        assert [receiver.receive().version for _ in range(1 + (replica < 2))][-1] == 2

    run(Job(trainer, 3), Job(engine, 3, distributed=False), seconds=60)


@pytest.mark.parametrize(
    ("fault_kind", "moment"),
    [*((signal.SIGKILL, moment) for moment in ("joining", "begin", "commit")), (signal.SIGSTOP, "joining")],
    ids=["dies joining", "dies beginning", "dies committing", "freezes joining"],
)
def test_a_lost_replica_does_not_fail_the_others(fault_kind, moment, address, tmp_path):
    # A death must be got over long before the timeout.
    options = fanning(timeout=300 if fault_kind == signal.SIGKILL else 3, group_bytes=1)

    def trainer(rank):
        with reshard.Sender(Rows(rank, 2), address, replicas=3, options=options) as sender:
            until(lambda: len(list(tmp_path.glob("ready*"))) == 3)
            with pytest.raises(reshard.PeerError, match=r"^replica 0: [^;]*engine rank 0[^;]*$") as caught:
                sender.send(1)
            assert caught.value.report.replicas == (1, 2)
            report = sender.send(2)
            assert (report.replicas, report.connect) == ((1, 2), 0)
            if rank == 0 and fault_kind == signal.SIGSTOP:
                os.kill(int(next(tmp_path.glob("faulty*")).suffix[1:]), signal.SIGKILL)

    def inject_fault(*_):
        (tmp_path / f"faulty.{os.getpid()}").touch()
        signal.raise_signal(fault_kind)

    def engine(replica):
        receiver = reshard.TensorReceiver(address, replica=replica, options=options)
        if replica == 0:
            setattr(*((fanout.FanOutGroup, "_join") if moment == "joining" else (receiver._sink, moment)), inject_fault)
        (tmp_path / f"ready{replica}").touch()
        until(lambda: len(list(tmp_path.glob("ready*"))) == 3)
        for version in 1, 2:
            taken = [tensor.clone() for group in receiver.receive() for _, tensor in group]
            assert taken[-1].equal(weights(version))
            assert (len(taken), receiver.version) == (1 + (version == 1 and moment == "commit"), version)

    run(Job(trainer, 2), Job(engine, 3, distributed=False), seconds=60)


@pytest.mark.parametrize("call", ["lend", "release"])
def test_replicas_give_up_on_a_trainer_that_is_stuck_in_a_call(call, address, tmp_path):
    def trainer(rank):
        def hang(*_):
            until(lambda: len(list(tmp_path.glob("gave up*"))) == 2)
            os._exit(0)

        source = Rows()
        if call == "lend":  # Within the fan-out's update, so the replicas know that it is overdue.
            callbacks.SourceCallbacks.lend, membership.MOST_TIMEOUTS_IN_A_STEP = hang, 1000
        else:  # After the commit, while one replica has yet to be let go of.
            source.release, membership.MOST_TIMEOUTS_IN_A_STEP, membership.GRACE_SECONDS = hang, 1, 0
        until(lambda: len(list(tmp_path.glob("ready*"))) == 2)
        reshard.Sender(source, address, replicas=2, options=fanning(timeout=2)).send(1)

    def engine(replica):
        receiver = reshard.Receiver(Columns(), address, replica=replica, options=reshard.Options(timeout=2))
        (tmp_path / f"ready{replica}").touch()
        with pytest.raises(reshard.PeerError, match="trainer rank 0"):
            while True:
                receiver.receive()
        (tmp_path / f"gave up {replica}").touch()

    run(Job(trainer), Job(engine, 2, distributed=False), seconds=40)


def test_replicas_outwait_one_that_never_comes(address):
    def trainer(rank):
        with reshard.Sender(Rows(), address, replicas=3, options=fanning(timeout=6)) as sender:
            with pytest.raises(reshard.PeerError, match=r"^replica 2: the engine never joined") as caught:
                sender.send(1)
            assert caught.value.report.replicas == (0, 1)

    def engine(replica):
        sink = Columns()
        reshard.Receiver(sink, address, replica=replica, options=reshard.Options(timeout=3)).receive()
        assert sink.holds(1)

    run(Job(trainer), Job(engine, 2, distributed=False), seconds=60)
