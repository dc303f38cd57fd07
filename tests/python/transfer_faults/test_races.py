"""Weights that are written or freed during an update, and what is fine to do meanwhile."""

import gc
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import peft
import pytest
import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, ShardingStrategy, fully_shard

import reshard
from jobs import Job, assert_same_bits, run
from toys import alone, failure_of, module

UNSAMPLED = 100  # An element that is neither at an end nor in the middle of a tensor or a shard.


def net(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(32, 32), nn.BatchNorm1d(32), nn.Linear(32, 32))


def state_of(model):
    return {name: tensor.detach().clone() for name, tensor in model.state_dict().items()}


class Gated(reshard.Sink):
    """Takes every tensor whole. `meanwhile` runs when the trainer has lent its memory, before that is read."""

    def __init__(self):
        self.meanwhile = lambda: None
        self.commits = []

    def describe(self, offer):
        self.tensors = {name: torch.zeros(info.shape, dtype=info.dtype) for name, info in offer.tensors.items()}
        return [reshard.Buffer.holding(name, tensor.shape, tensor.dtype) for name, tensor in self.tensors.items()]

    def begin(self, version):
        action, self.meanwhile = self.meanwhile, lambda: None
        action()
        return list(self.tensors.values())

    def commit(self, version):
        self.commits.append(version)


class Pair:
    def __init__(self, model, rank=0, ranks=1, **settings):
        self.sender, self.sink = reshard.Sender(model, "127.0.0.1:0"), Gated()
        self.receiver = reshard.Receiver(self.sink, self.sender.address, rank=rank, world_size=ranks, **settings)

    def send_around(self, action, version=9):
        """`action` runs on this thread, in the midst of a send that does not block."""
        has_begun, may_go = threading.Event(), threading.Event()
        self.sink.meanwhile = lambda: (has_begun.set(), may_go.wait())
        sending = self.sender.send(version, blocking=False)
        try:
            assert has_begun.wait(30)
            action()
        finally:
            may_go.set()
        return sending.result()

    def refusal(self, action):
        failure = failure_of(partial(self.send_around, action))
        assert failure.startswith("InputError")
        assert "wait_released()" in failure
        assert 9 not in self.sink.commits
        return failure


@torch.no_grad()
def poke(tensor):
    tensor.view(-1)[UNSAMPLED] += 1


def stepper(parameters, kind=torch.optim.SGD, **settings):
    """Its step changes no byte, so that nothing but the step itself can tell."""
    parameters = list(parameters)
    for parameter in parameters:
        parameter.grad = torch.zeros_like(parameter)
    return kind(parameters, lr=0.0, **settings)


class ThroughData(torch.optim.Optimizer):
    def __init__(self, parameters, lr):
        super().__init__(parameters, {})

    def step(self, closure=lambda: None):
        closure()
        poke(self.param_groups[0]["params"][0].data)


def swap_data(model):
    model[0].weight.data = model[0].weight.data + 1


WRITES = {
    "in place": (lambda model: poke(model[2].weight), "2.weight was written in place"),
    "state dict": (lambda model: model.load_state_dict(state_of(model)), "0.weight was written in place"),
    "data": (lambda model: model[2].bias.data.add_(1), "2.bias was written in place"),
    "numpy": (lambda model: model[2].weight.detach().numpy().fill(3), "2.weight was written in place"),
    "foreach": (lambda model: stepper(model.parameters(), foreach=True).step(), "the optimizer SGD took a step"),
    "fused": (lambda model: stepper(model.parameters(), torch.optim.AdamW, fused=True).step(), "optimizer AdamW"),
    "own optimizer": (lambda model: stepper(model.parameters(), ThroughData).step(), "optimizer ThroughData"),
    "swapped": (swap_data, "0.weight was freed or given other memory"),
}


@pytest.mark.parametrize("is_first", [True, False], ids=["connecting", "connected"])
@pytest.mark.parametrize("write", WRITES)
def test_a_write_fails_the_update_and_the_next_is_right(write, is_first):
    def test():
        action, phrase = WRITES[write]
        pair = Pair(model := net())
        if not is_first:
            pair.sender.send(1)
        assert phrase in pair.refusal(partial(action, model))
        assert pair.receiver.version is None
        pair.sender.send(2)
        assert_same_bits(pair.sink.tensors, state_of(model))

    alone(test)


def fsdp1(**settings):
    return partial(FullyShardedDataParallel, device_id=torch.device("cpu"), **settings)


WRAPPERS = {
    "fsdp2": fully_shard,
    "fsdp1": fsdp1(),
    "fsdp1-orig": fsdp1(use_orig_params=True),
    "fsdp1-stays-gathered": fsdp1(use_orig_params=True, sharding_strategy=ShardingStrategy.SHARD_GRAD_OP),
    "fsdp1-no-shard-mixed": fsdp1(
        sharding_strategy=ShardingStrategy.NO_SHARD,
        mixed_precision=MixedPrecision(torch.bfloat16, _module_classes_to_ignore=()),
    ),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_under_fsdp_a_step_is_seen_and_passes_are_not(wrapper):
    def both(rank):
        model = WRAPPERS[wrapper](nn.Sequential(net()[0], net()[2]))
        pair, wanted = Pair(model, rank, 2), state_of(nn.Sequential(net()[0], net()[2]))

        def forward():
            return model(torch.ones(2, 32)).sum()

        for action in lambda: forward().backward(), torch.no_grad()(forward), model.state_dict, forward:
            pair.send_around(action, 1)
            assert_same_bits(pair.sink.tensors, wanted)
        pair.send_around(lambda: forward().backward(), 1)

        for settings in {"foreach": True}, {"fused": True}:
            assert "took a step" in pair.refusal(stepper(model.parameters(), torch.optim.Adam, **settings).step)
        # On one rank alone, and with the same bytes afterwards.
        parameter = max(model.parameters(), key=torch.numel)
        assert "written in place" in pair.refusal(torch.no_grad()(lambda: rank and parameter.mul_(1)))
        if wrapper == "fsdp2":
            assert "written in place" in pair.refusal(lambda: poke(parameter.to_local().detach()))

    run(Job(both, 2))


def test_what_is_legitimate_raises_no_alarm():
    def test():
        model, critic = net(), net(1)
        pair, wanted = Pair(model), state_of(model)
        # A forward pass writes the running statistics.
        pair.send_around(lambda: (model(torch.randn(4, 32)).sum().backward(), stepper(critic.parameters()).step()))
        assert_same_bits(pair.sink.tensors, wanted)
        assert model[1].num_batches_tracked == 1

        optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
        for version in range(20):
            wanted, sending = state_of(model), pair.sender.send(version, blocking=False)
            sending.wait_released()
            optimizer.step()
            sending.result()
            assert_same_bits(pair.sink.tensors, wanted)

        sent = []
        optimizer.register_step_post_hook(lambda *_: sent.append(pair.sender.send(20, blocking=False)))
        optimizer.step()
        sent[0].result()
        assert_same_bits(pair.sink.tensors, state_of(model))

        with torch.inference_mode():
            frozen = net(2)
        pair = Pair(frozen)
        pair.sender.send(1)
        assert_same_bits(pair.sink.tensors, state_of(frozen))

    alone(test)


def test_a_compiled_step_is_seen_too():
    def test():
        pair = Pair(model := nn.Linear(2, 2))
        step = torch.compile(stepper(model.parameters(), foreach=True).step, backend="eager")
        step()
        assert "took a step" in pair.refusal(step)

    alone(test)


def test_a_blocking_send_that_another_thread_races():
    def test():
        pair, other = Pair(model := net()), ThreadPoolExecutor(1)
        pair.sender.send(1)
        pair.sink.meanwhile = lambda: other.submit(poke, model[0].weight).result()
        assert "0.weight was written in place" in failure_of(lambda: pair.sender.send(2))

        # This step begins before the send, and ends after it.
        has_begun, may_go = threading.Event(), threading.Event()
        step = other.submit(stepper(model.parameters(), ThroughData).step, lambda: (has_begun.set(), may_go.wait()))
        has_begun.wait()
        assert "took a step" in failure_of(lambda: pair.sender.send(3))
        may_go.set()
        step.result()
        assert pair.receiver.version is None
        pair.sender.send(4)
        assert pair.sink.commits == [1, 4]

    alone(test)


def test_merging_lora_meanwhile():
    def test():
        # B is zero, so no byte changes.
        model = peft.get_peft_model(net(), peft.LoraConfig(target_modules=["0"]))
        assert "0.weight was merged or unmerged" in Pair(model).refusal(model.merge_adapter)

    alone(test)


@pytest.mark.parametrize("fan_out", [False, True])
def test_no_replica_commits_or_stages_a_mixture(fan_out, address):
    def test():
        model, options = net(), reshard.Options(fan_out=fan_out, timeout=20)
        sender = reshard.Sender(model, address, replicas=3, options=options)
        sinks, threads = [Gated() for _ in range(3)], [ThreadPoolExecutor(1) for _ in range(3)]
        receivers = [
            thread.submit(reshard.Receiver, sink, address, replica=n, staged=n == 2, options=options).result()
            for n, (thread, sink) in enumerate(zip(threads, sinks, strict=True))
        ]

        def receive():
            return [thread.submit(receiver.receive) for thread, receiver in zip(threads, receivers, strict=True)]

        first = receive()
        sender.send(1)
        assert all(future.result() for future in first)
        receivers[2].swap()
        sending = sender.send(2, blocking=False)
        poke(model[0].weight)
        assert all("0.weight was written in place" in failure_of(future.result) for future in receive())
        assert "0.weight was written in place" in failure_of(sending.result)
        assert [sink.commits for sink in sinks] == [[1]] * 3
        assert (receivers[2].version, receivers[2].staged_version) == (1, None)

    alone(test)


def big(value):
    """So large that its memory is unmapped when it is freed."""
    return module(w=torch.full((9 << 20,), value), b=torch.full((4,), value))


def resize_and_back(model):
    model.w.untyped_storage().resize_(0).resize_(model.w.nbytes)


FREES = {
    "del": lambda model: delattr(model, "w"),
    "replaced": lambda model: setattr(model, "w", nn.Parameter(model.w + 0, requires_grad=False)),
    "data": lambda model: setattr(model.w, "data", torch.empty(0)),
    "to": lambda model: model.to(torch.bfloat16),
    "resize": lambda model: model.w.untyped_storage().resize_(0),
    "resize as FSDP1": lambda model: model.w._typed_storage()._resize_(0),
    "resize and back": resize_and_back,
    "shared": lambda model: model.share_memory(),
}


@pytest.mark.parametrize("free", FREES)
def test_freeing_the_trainers_tensor_meanwhile(free):
    def test():
        pair = Pair(model := big(1.0))
        if free in ("del", "replaced"):  # What was acquired is still whole.
            pair.send_around(partial(FREES[free], model))
            assert_same_bits(pair.sink.tensors, state_of(big(1.0)))
        else:
            assert "w was freed or given other memory" in pair.refusal(partial(FREES[free], model))

    alone(test)


@pytest.mark.parametrize("free", FREES)
def test_freeing_the_engines_tensor_meanwhile(free):
    def test():
        sender, engine, later = reshard.Sender(big(1.0), "127.0.0.1:0"), big(0.0), Gated()
        receivers = [
            reshard.Receiver(one, sender.address, rank=n, world_size=2) for n, one in enumerate((engine, later))
        ]
        later.meanwhile = partial(FREES[free], engine)
        assert "InputError: target rank 0: w " in failure_of(lambda: sender.send(1))
        assert [receiver.version for receiver in receivers] == [None, None]

    alone(test)


def test_no_memory_is_kept_after_an_update():
    def test():
        pair = Pair(model := net())
        pair.sender.send(1)
        storage = weakref.ref(model[0].weight.untyped_storage())
        with pytest.raises(reshard.InputError) as kept:
            pair.send_around(partial(swap_data, model))
        gc.collect()
        assert storage() is None, kept
        model[0].weight.untyped_storage().resize_(0)
        assert not torch._C._is_cow_tensor(model[0].weight)

    alone(test)


def test_memory_that_cannot_have_a_second_owner_refuses_to_be_freed():
    def test():
        weight = torch.ones(9 << 20)
        pair = Pair(model := module(w=torch.from_numpy(weight.numpy().copy())))

        def share():
            assert "cannot be freed yet" in failure_of(model.share_memory)

        pair.send_around(share)
        assert torch.equal(pair.sink.tensors["w"], weight)

    alone(test)


@pytest.mark.parametrize("place", ["pre-hook", "step", "post-hook"])
def test_a_step_may_begin_by_waiting_for_the_release(place):
    def test():
        pair, has_begun = Pair(model := net()), threading.Event()

        def wait(*_):
            has_begun.set()
            time.sleep(0.2)  # The update looks at the step before it waits.
            sending.wait_released()

        optimizer = stepper(model.parameters(), torch.optim.SGD if place == "post-hook" else ThroughData)
        if place != "step":
            getattr(optimizer, f"register_step_{place.replace('-', '_')}")(wait)
        pair.sink.meanwhile = has_begun.wait
        wanted, sending = state_of(model), pair.sender.send(1, blocking=False)
        optimizer.step(*[wait] * (place == "step"))
        if place == "post-hook":
            assert "took a step" in failure_of(sending.result)
        else:
            sending.result()
            assert_same_bits(pair.sink.tensors, wanted)

    alone(test)
