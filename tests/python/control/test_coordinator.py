"""The lifecycle of an update, over an engine of one worker whose client notes each call."""

import signal
import threading
from unittest import mock

import pytest
import torch.distributed as dist

import reshard
from jobs import Job, run
from reshard._control import Candidate, Coordinator, EngineClient, EngineStatus, SenderTransfer, Updater
from reshard._engines import WeightState, WorkerReply
from reshard._errors import Failure
from toys import Columns, Rows, alone, failure_of

OPTIONS = reshard.Options(timeout=30)
BEFORE = ["status", "pause", "set_version incomplete", "wake_weights"]
AFTER = ["post_process", "flush", "set_version 1", "wake_cache", "resume"]


class Engine(EngineClient):
    """`faults` has, for some calls, what to do first. Each is used once."""

    def __init__(self, name="the engine"):
        self.name, self.sink, self.receiver, self.config = name, Columns(), None, None
        self.version, self.is_serving, self.is_asleep = "0", True, False
        self.calls, self.faults = [], {}

    def __str__(self):
        return self.name

    def note(self, call):
        self.calls.append(call)
        self.faults.pop(call, lambda: None)()

    def status(self, last_version):
        self.note("status")
        return EngineStatus(self.version, WeightState.VALID, self.is_serving, is_local=True)

    def pause(self):
        self.note("pause")
        self.is_serving = False

    def wake_weights(self):
        self.note("wake_weights")
        was_asleep, self.is_asleep = self.is_asleep, False
        return not was_asleep

    def call_workers(self, request, *, is_serving):
        assert is_serving == self.is_serving
        self.forgot, self.sink.calls, failure, audit = request.forget, [], None, None
        try:
            self.note(request.step)
            audit = self.take_step(request)
        except reshard.Error as error:
            failure = Failure.of(error)
        return [WorkerReply(WeightState.VALID, bool(self.sink.calls), failure, audit=audit)]

    def take_step(self, request):
        config = request.config
        if config != self.config:
            options, staged = reshard.Options(token=config.token, timeout=30), request.step == "start_staging"
            self.config = config
            self.receiver = reshard.Receiver(
                self.sink, config.address, replica=config.replica, staged=staged, options=options
            )
        if request.step == "audit":
            return self.receiver.audit()
        self.receiver.swap(request.version) if request.step == "swap" else self.receiver.receive()
        return None

    def post_process(self):
        self.note("post_process")

    def flush(self):
        self.note("flush")

    def set_version(self, version):
        self.note(f"set_version {version}")
        self.version = version

    def wake_cache(self):
        self.note("wake_cache")

    def resume(self):
        self.note("resume")
        self.is_serving = True

    def serves(self, version):
        return self.is_serving and self.version == str(version) and self.sink.holds(version)


def fail():
    raise reshard.SystemError("a fault")


def parts(*engines, source=None, staged=False, audits=False):
    candidates = [Candidate(str(one), True, lambda one=one: one) for one in engines]
    coordinator = Coordinator(lambda: candidates, OPTIONS.timeout, audits=audits)
    return coordinator, SenderTransfer(coordinator, source or Rows(), level=3, staged=staged, options=OPTIONS)


@pytest.mark.parametrize("staged", [False, True])
def test_the_order_of_an_update(staged):
    def test():
        engine = Engine()
        Updater(*parts(engine, staged=staged)).update(1)
        before = ["status", "start_staging", *BEFORE[1:], "swap"] if staged else [*BEFORE, "receive"]
        assert engine.calls == [*before, *AFTER]
        assert engine.serves(1) and not engine.forgot

    alone(test)


@pytest.mark.parametrize(
    ("call", "is_asleep", "version", "is_serving", "remark"),
    [
        ("status", False, "0", True, "a fault$"),
        ("pause", False, "0", True, "a fault$"),
        ("set_version incomplete", False, "0", True, "a fault$"),
        ("receive", False, "0", True, "a fault$"),
        ("receive", True, "incomplete", False, "its weights are incomplete"),
        ("wake_weights", True, "incomplete", False, "its weights are incomplete"),
        ("post_process", False, "incomplete", False, "its weights are incomplete"),
        ("flush", False, "incomplete", False, "its weights are incomplete"),
        ("set_version 1", False, "incomplete", False, "its weights are incomplete"),
        ("resume", False, "1", True, "a fault$"),
    ],
)
def test_what_a_failure_leaves_and_that_a_new_updater_repairs_it(call, is_asleep, version, is_serving, remark):
    def test():
        engine = Engine()
        engine.faults[call], engine.is_asleep = fail, is_asleep
        with pytest.raises(reshard.SystemError, match=remark):
            Updater(*parts(engine)).update(1)
        assert (engine.version, engine.is_serving) == (version, is_serving)
        assert engine.sink.is_untouched() or version != "0"

        updater = Updater(*parts(engine))
        if not is_serving:
            assert "must stay paused" in failure_of(updater.wake_up) and not engine.is_serving
        updater.update(2)
        assert engine.serves(2) and engine.forgot == (not is_serving)

    alone(test)


def test_a_failure_resumes_only_an_engine_that_was_serving_and_is_to_resume():
    def test():
        for was_serving in False, True:
            engine = Engine()
            engine.faults["receive"], engine.is_serving = fail, was_serving
            with pytest.raises(reshard.SystemError, match="has whole weights, and is left paused"):
                Updater(*parts(engine)).update(1, resume=not was_serving)
            assert (engine.version, engine.is_serving) == ("0", False)

    alone(test)


def test_an_engine_that_cannot_resume_keeps_its_new_version():
    def test():
        engine = Engine()
        updater = Updater(*parts(engine))
        engine.faults = {"wake_cache": fail, "resume": fail}
        assert "has whole weights, but may be left paused" in failure_of(lambda: updater.update(1))
        updater.wake_up()
        assert engine.serves(1)

    alone(test)


def test_a_failure_while_staging_pauses_nothing():
    def test():
        engine = Engine()
        engine.faults["start_staging"] = fail
        assert failure_of(lambda: Updater(*parts(engine, staged=True)).update(1)) == "SystemError: a fault"
        assert engine.calls == ["status", "start_staging"]

    alone(test)


def test_an_engine_that_fails_its_audit_is_stopped_or_said_not_to_be():
    def test():
        for can_pause, remark in (True, "is left paused"), (False, "could not be paused, and must not serve"):
            engine = Engine()
            updater = Updater(*parts(engine))
            updater.update(1)
            assert updater.audit().version == 1
            engine.sink.tensor[0, 0] += 1
            engine.faults = {} if can_pause else {"pause": fail}
            with pytest.raises(reshard.SystemError, match=f"^the engine: .*{remark}"):
                updater.audit()
            assert (engine.version, engine.is_serving) == ("incomplete", not can_pause)

    alone(test)


def test_split_phases_resume_the_others_before_every_rank_raises():
    def train(rank):
        engine = Engine(f"engine {rank}")
        coordinator, transfer = parts(engine, source=Rows(rank, 2), audits=True)
        engine.faults = {"flush": fail} if rank else {}
        coordinator.begin(resume=False)
        assert coordinator.write(1, transfer) is None and not engine.is_serving
        coordinator.resume()
        assert failure_of(lambda: coordinator.end("serve")) == (
            "SystemError: replica 1: a fault; engine 1 is left paused, and its weights are incomplete until an update "
            "succeeds; 1 of the 2 engines serve"
        )
        return engine.serves(1), engine.calls[-3:]

    [[first, second]] = run(Job(train, 2))
    assert first == (True, ["wake_cache", "audit", "resume"]) and not second[0]


def parts_on(rank, *engines):
    """Rank 0 of two drives them all. The timeout is for waiting out."""
    candidates = [Candidate(str(one), True, lambda one=one: one) for one in engines] * (rank == 0)
    coordinator = Coordinator(lambda: candidates, 2)
    return coordinator, SenderTransfer(coordinator, Rows(rank, 2), level=3, options=reshard.Options(timeout=2))


def test_a_rank_that_drives_no_engine_stays_in_step_with_one_that_was_frozen():
    def train(rank):
        def start_and_freeze(*arguments):
            sending = start(*arguments)
            dist.barrier()
            return sending

        engine, start = Engine(), reshard.Sender.start
        updater = Updater(*parts_on(rank, engine))
        updater.update(1)
        with (
            mock.patch.object(reshard.Sender, "start", start if rank else start_and_freeze),
            mock.patch.object(Rows, "acquire", lambda *_: fail()),
        ):
            assert failure_of(lambda: updater.update(2)).startswith("PeerError: trainer rank 0 is gone")
        if rank:
            dist.barrier()
        dist.barrier()
        updater.update(3)
        return engine.serves(3)

    assert run(Job(train, 2)) == [[True, False]]


def test_an_engine_that_is_slow_to_disconnect_does_not_keep_another_paused():
    def train(rank):
        frozen, other = Engine("the frozen one"), Engine()
        frozen.faults["flush"], frozen.disconnect = fail, threading.Event().wait
        coordinator, transfer = parts_on(rank, frozen, other)
        coordinator.begin(resume=False)
        coordinator.write(1, transfer)
        coordinator.resume()
        assert "1 of the 2 engines serve" in failure_of(lambda: coordinator.end("serve"))
        return other.serves(1)

    assert run(Job(train, 2)) == [[True, False]]


def test_a_slow_engine_does_not_keep_another_paused():
    def test():
        slow, quick, has_resumed = Engine("slow"), Engine("quick"), threading.Event()
        quick.faults["resume"] = has_resumed.set
        slow.faults["receive"] = lambda: has_resumed.wait(20) or fail()
        assert Updater(*parts(slow, quick)).update(1).replicas == (0, 1)
        assert slow.serves(1) and quick.serves(1)

    alone(test)


def test_an_engine_that_another_has_updated_gets_a_new_connection():
    def test():
        engine = Engine()
        updater = Updater(*parts(engine))
        assert updater.update(1).joined and not updater.update(2).joined
        engine.version = "7"
        assert "does not have our last update" in failure_of(updater.audit)
        assert updater.update(3).joined and engine.serves(3)

    alone(test)


def test_a_signal_handler_can_close_the_updater_during_an_update():
    def test():
        def close(*_):
            updater.close()
            is_closed.set()

        def signal_and_go_on():
            signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM)
            assert is_closed.wait(20)

        engine, is_closed = Engine(), threading.Event()
        updater = Updater(*parts(engine))
        updater.update(1)
        signal.signal(signal.SIGTERM, close)
        engine.faults["receive"] = signal_and_go_on
        assert not updater.update(2).joined and engine.serves(2)
        assert updater.update(3).joined and engine.serves(3)

    alone(test)
