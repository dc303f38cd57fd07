"""What a failure leaves behind, and what repairs it."""

import asyncio
import os
import signal
import threading
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

import rollouts
from actors import ActorError
from jobs import assert_same_bits
from verl_jobs import (
    AWAKE,
    FSDP2,
    PLUG_IN,
    SGLANG,
    STANDALONE,
    STOCK_SGLANG,
    STOCK_VLLM,
    VLLM,
    job,
    make_model,
    setting,
)

# isort: split
from sglang.srt.managers.scheduler import Scheduler

import reshard
from reshard import _ports, _replicas
from reshard._staged import StagedSink
from reshard._tracing import EngineSink

FAILURE = ActorError, reshard.Error  # In a trainer's worker, or in the driver.
STAGED = [*STANDALONE, setting("staged", True)]


@pytest.fixture
def model(tmp_path):
    return make_model(tmp_path / "model", "qwen2")


def test_a_failed_flush_sets_no_version(model):
    def break_the_flush():
        Scheduler.flush_cache = lambda *_, **__: False

    with job(model, *PLUG_IN, *FSDP2, *STOCK_SGLANG, AWAKE, ranks=1, tp=1, replicas=0) as run:
        replica = run.add_replica(before=break_the_flush)
        with pytest.raises(ActorError, match=r"SystemError: .* failed /flush_cache"):
            run.manager.update_weights(1)
        last = rollouts.cpu_sglang.as_noted(["end_weight_update", "flush_cache", "update_weight_version", "abort"])
        assert replica.events()[-len(last) :] == last
        assert replica.running.version() == "incomplete"


@pytest.mark.parametrize("placement", [[], STANDALONE], ids=["colocated", "standalone"])
@pytest.mark.parametrize("engine", [SGLANG, VLLM], ids=["sglang", "vllm"])
def test_a_failure_part_way_is_repaired_by_the_next_update(model, engine, placement):
    fault = model.parent / "fault"

    def commit(sink, version, original=EngineSink.commit):
        assert not fault.exists(), "a fault"
        original(sink, version)

    EngineSink.commit = commit
    os.environ["RESHARD_TOKEN"] = "a-secret-word"
    with job(model, *PLUG_IN, *FSDP2, *engine, *placement, AWAKE) as run:
        (replica,) = run.manager.replicas
        run.update()
        replica.events()
        fault.touch()
        with pytest.raises(FAILURE, match=r"(?s)a fault.*are incomplete until an update succeeds"):
            run.update()
        assert {"abort", "step=2", "resume_generation"} & set(replica.events()) == {"abort"}
        fault.unlink()
        run.update()
        assert replica.events()[-1] == "resume_generation"
        run.assert_engines_hold_the_weights()
        assert engine is VLLM or replica.running.version() == "3"


def let_vllm_flush(server, can_flush):
    server.engine.can_flush = can_flush


@pytest.mark.parametrize("engine", [VLLM, STOCK_VLLM], ids=["level 3", "level 1"])
def test_a_flush_that_vllm_turns_down_sets_no_version(model, engine):
    with job(model, *PLUG_IN, *FSDP2, *engine, AWAKE, ranks=1, tp=1) as run:
        (replica,) = run.manager.replicas
        replica.server.apply(let_vllm_flush, False).result()
        with pytest.raises(ActorError, match=r"(?s)SystemError: .*vLLM could not flush"):
            run.manager.update_weights(1)
        assert replica.events()[-2:] == ["flush", "abort"]
        replica.server.clear_kv_cache.remote().result()  # verl's own calls are as they were.
        replica.server.apply(let_vllm_flush, True).result()
        for step, last in (2, "resume_generation"), (3, "step=3"):
            run.manager.update_weights(step)
            assert replica.events()[-1] == last


def test_level_1_checks_every_tensor_before_it_sends_one(model):
    overrides = [*STOCK_SGLANG, AWAKE, setting("level", 1)]
    with job(model, *PLUG_IN, *FSDP2, *overrides, tp=2) as run:
        run.trainers.apply(getattr, "rank")  # They have loaded the model.
        file = model / "model.safetensors"
        save_file(load_file(file) | {"model.extra.weight": torch.ones(1)}, model / "new")
        (model / "new").rename(file)
        for result in run.trainers.update_weights(global_steps=1):
            with pytest.raises(ActorError, match=r"has model\.extra\.weight, but the trainer does not"):
                result.result(60)
        assert run.manager.replicas[0].events() == ["abort"]


def test_an_engine_that_cannot_be_called_is_not_waited_for(model):
    with job(model, PLUG_IN[0], setting("timeout", 3600), *FSDP2, *VLLM, AWAKE, ranks=1, tp=1, replicas=0) as run:
        run.cluster.start("vllm_server_0_0", object)
        with pytest.raises(ActorError, match="no attribute '__ray_call__'"):
            run.manager.update_weights(1)


@pytest.mark.parametrize(
    ("engine", "placement"),
    [(VLLM, [*STANDALONE, setting("fan_out", True)]), (SGLANG, STAGED), (VLLM, []), (SGLANG, [AWAKE])],
    ids=["standalone vllm, fanned out", "staged sglang", "colocated vllm", "colocated sglang"],
)
def test_a_dead_replica_does_not_stop_the_other(model, engine, placement):
    def die(*_):
        os.kill(os.getpid(), signal.SIGKILL) if engine is VLLM else os.killpg(0, signal.SIGKILL)  # Its own group.

    is_standalone = STANDALONE[0] in placement
    last = "resume_generation" if is_standalone else "step={}" if AWAKE in placement else "wake:kv_cache"
    # No test waits for this long, so the dead one is not waited for.
    with job(model, PLUG_IN[0], setting("timeout", 3600), *FSDP2, *engine, *placement, tp=1, replicas=0) as run:
        with mock.patch.object(StagedSink if placement is STAGED else EngineSink, "commit", die):
            doomed = run.add_replica()
        other = run.add_replica()
        for step in (1, 2):  # It dies in the midst of one update, and is not there for the next.
            with pytest.raises(FAILURE, match=f"(?s)replica 0: .*1 of the 2 replicas now serve step {step}"):
                run.update([other])
            assert other.events()[-1] == last.format(step)
            assert not {last.format(step), f"step={step}"} & set(doomed.events())
            run.assert_engines_hold_the_weights([other])
            run.cluster.kill(doomed.server)
        if is_standalone:
            run.manager.remove_replicas([doomed])
            assert run.update()["reshard/connect_seconds"] == 0


def test_a_failure_while_staging_leaves_the_replica_serving(model):
    fault = model.parent / "fault"

    def commit(sink, version, original=StagedSink.commit):
        assert not fault.exists(), "a fault"
        original(sink, version)

    StagedSink.commit = commit
    with job(model, *PLUG_IN, *FSDP2, *VLLM, *STAGED, ranks=1, tp=1) as run:
        (replica,) = run.manager.replicas
        run.update()
        old, _ = replica.tensors(), replica.events()
        fault.touch()
        with pytest.raises(reshard.SystemError, match="a fault"):
            run.update()
        assert replica.events() == []
        assert_same_bits(replica.tensors()[0], old[0])
        fault.unlink()
        run.update()
        run.assert_engines_hold_the_weights()


def spoil_on_waking(server):
    """As an engine would that restored a stale copy along with its KV cache."""
    server.resume_kv_cache = spoil = lambda: server.engine.workers[-1].apply(rollouts.drop_weights)
    server.wake_up = lambda tags: spoil() if tags == ["kv_cache"] else None


@pytest.mark.parametrize("placement", [[], STANDALONE], ids=["colocated", "standalone"])
def test_an_audit_finds_what_waking_has_spoilt(model, placement):
    with job(model, *PLUG_IN, *FSDP2, *VLLM, *placement, setting("audit", True), ranks=1, tp=1) as run:
        (replica,) = run.manager.replicas
        replica.server.apply(spoil_on_waking).result()
        with pytest.raises(FAILURE, match=r"SystemError: .*\.weight.*are incomplete"):
            run.update()
        events = replica.events()
        assert "abort" in events and events[-1] == ("audit" if placement else "abort")


def fail_in_the_next_update(trainer):
    def start(*_):
        raise reshard.SystemError("the trainer's own fault")

    reshard.Sender._start = start


def test_a_colocated_replica_is_paused_when_the_trainer_fails(model):
    with job(model, *PLUG_IN, *FSDP2, *VLLM, AWAKE, ranks=1, tp=1) as run:
        run.trainers.apply(fail_in_the_next_update)
        with pytest.raises(ActorError, match="own fault"):
            run.update()
        assert run.manager.replicas[0].events() == ["abort"]


async def freeze(*_, **__):
    await asyncio.Future()


def freeze_its_engine(server):
    server.collective_rpc = freeze


def test_a_frozen_replica_does_not_stop_the_other(model):
    with job(model, *PLUG_IN, *FSDP2, *VLLM, *STANDALONE, ranks=1, tp=1, replicas=2) as run:
        from reshard.verl import _attempts

        def impatient(work, timeout, after, in_time=_attempts.in_time):
            """Only the frozen one's time is cut short, so a slow machine fails nothing."""
            return in_time(work, 0.1 if work.cr_frame.f_locals.get("replica") is frozen else timeout, after)

        frozen, other = run.manager.replicas
        frozen.server.apply(freeze_its_engine).result()
        _attempts.in_time = impatient
        with pytest.raises(reshard.PeerError, match=r"replica 0: no answer within .*1 of the 2 replicas now serve"):
            run.update()
        assert frozen.events() == [] and other.events()[-1] == "resume_generation"


def die_in_the_next_update(trainer):
    trainer.actor._actor.settle = lambda _: os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize("placement", [STANDALONE, STAGED], ids=["plain", "staged"])
def test_a_trainer_rank_dies(model, placement):
    with job(model, PLUG_IN[0], setting("timeout", 3600), *FSDP2, *VLLM, *placement, tp=1) as run:
        (replica,) = run.manager.replicas
        run.update()
        replica.events()
        run.trainers.workers[1].apply(die_in_the_next_update).result()
        with pytest.raises(reshard.Error, match="trainer rank"):
            run.update()
        assert replica.events() == ([] if placement is STAGED else ["abort", "release_kv_cache", "receive:3"])


def freeze_in_the_next_update(trainer):
    trainer.actor._actor.settle = lambda _: os.kill(os.getpid(), signal.SIGSTOP)


def hang_in_the_next_update(trainer):
    """Its process still answers."""
    _ports.SourcePort.lend = lambda *_: threading.Event().wait()
    _replicas.MOST_TIMEOUTS_IN_A_STEP = _replicas.OVERTIME_SECONDS = 0


@pytest.mark.parametrize("fate", [freeze_in_the_next_update, hang_in_the_next_update])
def test_a_trainer_with_no_rank_left_to_tell_is_given_up(model, fate):
    with job(model, PLUG_IN[0], setting("timeout", 3600), *FSDP2, *VLLM, *STAGED, ranks=1, tp=1) as run:
        from reshard.verl._manager import _Update

        def send(update, original=_Update._send):
            update._timeout = 0.5  # Only from here, so a slow machine fails nothing.
            return original(update)

        run.update()
        run.trainers.apply(fate)
        _Update._send = send
        with pytest.raises(reshard.PeerError, match="a trainer rank failed: no answer"):
            run.update()
