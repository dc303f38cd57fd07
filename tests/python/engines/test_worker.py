"""The dispatcher of steps, and what its replies say of the weights."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import reshard
from reshard._engines import EngineWorker, ModelAdapter, WorkerConfig, WorkerReply, WorkerRequest
from toy_engines import Tensors, Toy, random_tensors


class Rank(ModelAdapter):
    """It fails at the place that `fault` names."""

    fault = None

    def __init__(self):
        super().__init__(Toy(lambda model, name, tensor: model.w.weight.copy_(tensor), w=torch.ones(300)))

    def rank_and_size(self, size):
        return 0, 1

    def check_writable(self):
        assert self.fault != "before any write", self.fault

    def finish(self):
        assert self.fault != "in the commit", self.fault

    @contextlib.contextmanager
    def writing(self):
        yield
        assert self.fault != "after the commit", self.fault


def ask(worker, *request, **fields):
    return WorkerReply.decode(worker.handle(WorkerRequest.decode(WorkerRequest(*request, **fields).encode())).encode())


@pytest.fixture
def rank():
    return Rank()


@pytest.fixture
def worker(rank):
    with contextlib.closing(EngineWorker(lambda: rank)) as worker:
        yield worker


@pytest.fixture
def tensors():
    return random_tensors(w=(300,))


@pytest.fixture
def sender(tensors):
    with reshard.Sender(Tensors(tensors), "127.0.0.1:0", options=reshard.Options(timeout=60)) as sender:
        yield sender


@pytest.fixture
def update(worker, sender):
    """Takes a step beside an update. The worker is on another thread, so the Sender does not write its sink."""
    with ThreadPoolExecutor(1) as engine:

        def update(step, version):
            reply = engine.submit(ask, worker, step, WorkerConfig(sender.address, connection="ours"), version)
            with contextlib.suppress(reshard.Error):
                sender.send(version)
            return reply.result()

        yield update


@pytest.mark.parametrize(
    ("fault", "weights", "has_written"),
    [
        ("before any write", "valid", False),
        ("in the commit", "incomplete", True),
        ("after the commit", "incomplete", True),
    ],
)
def test_a_reply_tells_what_a_failure_has_left(rank, worker, update, tensors, fault, weights, has_written):
    rank.fault = fault
    reply = update("receive", 1)
    assert fault in reply.failure.message and (reply.weights, reply.has_written) == (weights, has_written)
    reply = ask(worker, "status")
    assert (reply.weights, reply.has_written) == (weights, False)
    rank.fault = None
    reply = update("receive", 2)
    assert (reply.failure, reply.weights, reply.has_written) == (None, "valid", True)
    assert torch.equal(rank.model.w.weight, tensors["w"])


def test_staging_swapping_auditing_and_closing(rank, worker, update, tensors):
    assert not update("start_staging", 1).has_written and rank.model.w.weight.eq(1).all()
    assert ask(worker, "swap", version=1).has_written and torch.equal(rank.model.w.weight, tensors["w"])
    assert ask(worker, "audit").audit == reshard.Audit(version=1, bytes=1200, skipped=())
    rank.model.w.weight.data[1] += 1
    reply = ask(worker, "audit")
    assert (reply.failure.kind, reply.weights) == ("SystemError", "incomplete")
    for closed, left in ("another", "ours"), ("ours", ""):
        ask(worker, "close", WorkerConfig("", connection=closed))
        assert ask(worker, "status").status.connection == left


def test_the_trainer_can_label_the_weights_and_say_that_they_are_lost(worker):
    ask(worker, "set_label", label="7")
    reply = ask(worker, "status", forget=True)
    assert (reply.status.label, reply.weights) == ("7", "absent")


def test_it_never_raises(worker):
    assert "not connected" in ask(worker, "swap").failure.message
    assert "needs a config" in ask(worker, "receive").failure.message
    reply = ask(EngineWorker(lambda: 1 / 0), "status")
    assert "ZeroDivisionError" in reply.failure.message and reply.weights == "incomplete"


@pytest.mark.parametrize("text", ["secret", '{"step": "secret", "config": null}', '{"step": "audit", "secret": 1}'])
def test_a_request_of_another_release_is_refused_without_being_quoted(text):
    with pytest.raises(reshard.InputError, match="same release") as caught:
        WorkerRequest.decode(text)
    assert "secret" not in str(caught.value) and caught.value.__context__ is None
