"""An update and the rest of a vLLM worker: its sleep, its readiness, its memory and its draft model."""

import vllm_ranks  # noqa: F401

# isort: split
import contextlib
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from vllm.config import CacheConfig
from vllm.distributed.weight_transfer.base import WeightTransferEngine
from vllm.model_executor.layers.attention import Attention
from vllm.platforms import current_platform
from vllm.v1.worker.gpu_worker import Worker

import reshard
import reshard.vllm
from checkpoints import MODELS, Files, versions
from cpu_vllm import memory
from jobs import Job, assert_same_bits, run
from reshard._engines import TracedSink, WorkerConfig
from vllm_ranks import OPTIONS, configure, follow, fresh_load, reply_to, send, step, tensors_of, workers

HAS_BACKENDS = hasattr(WeightTransferEngine, "start_weight_update")
HAS_GUARD = hasattr(Worker, "has_incomplete_weight_update")
BACKEND = {"extension": "", "weight_transfer_config": {"backend": "reshard"}}


def test_a_worker_tells_how_it_sleeps(tmp_path, address):
    folders = versions(MODELS / "qwen3", tmp_path)

    def engine(worker):
        def state():
            reply = step(worker, "status")
            return reply.status.is_asleep, reply.weights == "valid"

        worker.reshard_receive(address, timeout=60)
        assert state() == (False, True)
        for level in (1, 2):
            worker.sleep(level)
            assert state() == (True, level == 1)
            worker.wake_up(["weights"])
            assert state() == (False, level == 1)

    trainer = Job(lambda rank: send(Files(folders), address, [1]), distributed=False)
    run(trainer, workers(configure(folders[0]), engine))


def test_weights_that_were_dropped_before_the_first_call_do_not_count():
    def engine(worker):
        worker.sleep(2)
        worker.wake_up()
        assert step(worker, "status").weights == "absent"

    run(workers(configure(MODELS / "qwen3"), engine))


@pytest.mark.skipif(not HAS_GUARD, reason="this release has no guard for updates")
def test_an_engine_is_not_ready_while_it_is_incomplete(tmp_path, address):
    folders = versions(MODELS / "qwen3", tmp_path)

    def train(rank):
        with reshard.Sender(Files(folders), address, options=OPTIONS) as sender:
            with pytest.raises(reshard.Error, match="before any write"):
                sender.send(1)
            with pytest.raises(reshard.Error, match="out of memory"):
                sender.send(1)
            sender.send(2)

    def engine(worker):
        def receive(place=None, name=None, error=None):
            with mock.patch.object(place, name, side_effect=error) if place else contextlib.nullcontext():
                reply = reply_to(worker, "receive", WorkerConfig(address, timeout=60))
            assert bool(reply.failure) == bool(error)
            return reply.weights, reply.has_written, worker.has_incomplete_weight_update()

        assert receive(TracedSink, "begin", RuntimeError("before any write")) == ("valid", False, False)
        late = Attention, "process_weights_after_loading", RuntimeError("out of memory")
        assert receive(*late) == ("incomplete", True, True)
        assert receive() == ("valid", True, False)
        worker.model_runner.get_model().model.norm.weight.data[0] += 1
        assert reply_to(worker, "audit").weights == "incomplete" and worker.has_incomplete_weight_update()

    run(Job(train, distributed=False), workers(configure(folders[0]), engine))


@pytest.mark.skipif(not hasattr(CacheConfig, "enable_extensible_kv_cache"), reason="this release lends no memory")
def test_an_update_borrows_the_memory_of_a_cleared_cache(tmp_path, address, monkeypatch):
    folders = versions(MODELS / "qwen3", tmp_path)

    def engine(worker):
        # A GPU that the cache fills.
        cache = worker.model_runner.extensible_kv_cache = mock.Mock(torch_memory_limit=5)
        worker.cache_config.enable_extensible_kv_cache = True
        monkeypatch.setattr(type(current_platform), "free_device_memory", lambda _: 0, raising=False)
        for name in ("memory_reserved", "memory_allocated"):
            monkeypatch.setattr(torch.accelerator, name, lambda: 0)
        monkeypatch.setattr(Attention, "process_weights_after_loading", cache.write)

        assert step(worker, "status").status.lends_memory
        worker.set_kv_cache_reclaimable(True)
        worker.reshard_receive(address, timeout=60)
        calls = [name for name, *_ in cache.mock_calls]
        limit = "set_torch_memory_limit"
        assert calls == ["release_physical", limit, *["write"] * calls.count("write"), "recommit", limit]
        assert "write" in calls

        del worker._kv_cache_reclaimable, worker._incomplete_weight_updates
        guard, loan = step(worker, "status").warnings
        assert "may still report that it is ready" in guard and "gpu_memory_utilization" in loan
        worker.reshard_receive(address, timeout=60)

    run(Job(lambda rank: send(Files(folders), address), distributed=False), workers(configure(folders[0]), engine))


def give_draft(worker, folder):
    """vLLM's proposers need its compiled kernels, so this puts a model where they would."""
    with memory.pool("weights"):
        draft = fresh_load(worker, folder)
    worker.model_runner.drafter = SimpleNamespace(model=draft)
    worker.model_runner.get_draft_model = lambda: draft
    return draft


def receiver(worker, address):
    """By the weight-transfer backend if the worker has one, and else by the extension."""
    if worker.weight_transfer_engine is None:
        return lambda version: worker.reshard_receive(address, timeout=60)
    worker.init_weight_transfer_engine({"address": address, "timeout": 60})

    def receive(version):
        worker.start_weight_update()
        worker.update_weights({})
        worker.finish_weight_update()

    return receive


NEEDS_BACKENDS = pytest.mark.skipif(not HAS_BACKENDS, reason="this release's backends cannot write the model")


@pytest.mark.parametrize("arguments", [{}, pytest.param(BACKEND, marks=NEEDS_BACKENDS)], ids=["extension", "backend"])
def test_a_stale_draft_is_a_warning_and_a_blank_one_an_error(arguments, tmp_path, address):
    folders = versions(MODELS / "qwen3", tmp_path)

    def train(rank):
        with reshard.Sender(Files(folders), address, options=OPTIONS) as sender:
            sender.send(1)
            with pytest.raises(reshard.InputError, match=r"draft model.*sleep at level 1"):
                sender.send(2)

    def engine(worker):
        give_draft(worker, folders[0])
        worker.vllm_config.speculative_config = SimpleNamespace(method="draft_model")
        worker.sleep(1)
        worker.wake_up()
        with mock.patch("reshard._engines.worker.log") as log:
            receive = receiver(worker, address)
            receive(1)
            worker.sleep(2)
            worker.wake_up()
            with pytest.raises(reshard.InputError, match="draft model"):
                receive(2)
        assert all(one.isnan().all() for one in worker.model_runner.get_model().parameters())
        ((warning,),) = (call.args for call in log.warning.mock_calls)
        assert "draft model is not updated" in warning
        assert arguments or step(worker, "status").warnings == [warning]

    reshard.vllm._register()
    run(Job(train, distributed=False), workers(configure(folders[0], **arguments), engine))


@pytest.mark.skipif(not hasattr(Worker, "_get_sleep_parameters"), reason="this release cannot keep a draft in sleep")
def test_the_remedy_for_a_blank_draft(tmp_path, address):
    folders = versions(MODELS / "qwen3", tmp_path)

    def engine(worker):
        draft = give_draft(worker, folders[0])
        follow(worker, folders, receiver(worker, address))
        assert_same_bits(tensors_of(draft), tensors_of(fresh_load(worker, folders[0])))

    config = configure(folders[0], sleep_preserve_parameter_names=["draft.*"])
    run(Job(lambda rank: send(Files(folders), address), distributed=False), workers(config, engine))


@NEEDS_BACKENDS
def test_the_weight_transfer_backend(tmp_path, address):
    folders = versions(MODELS / "deepseek_v3", tmp_path)

    def engine(worker):
        follow(worker, folders, receiver(worker, address))
        assert not (HAS_GUARD and worker.has_incomplete_weight_update())
        worker.start_weight_update()
        with pytest.raises(reshard.InputError, match="no weights have arrived"):
            worker.finish_weight_update()

    reshard.vllm._register()
    trainer = Job(lambda rank: send(Files(folders), address), distributed=False)
    run(trainer, workers(configure(folders[0], tp=2, **BACKEND), engine))


@pytest.mark.skipif(HAS_BACKENDS, reason="this release can have the backend")
def test_the_backend_says_what_it_needs():
    reshard.vllm._register()
    with pytest.raises(AssertionError, match=r"needs vLLM 0\.26 or later; use reshard\.vllm\.WorkerExtension"):
        run(workers(configure(MODELS / "qwen3", **BACKEND), lambda worker: None))
