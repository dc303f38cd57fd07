"""What a loader may do with a tensor: either it is traced, or it falls back, and the bits are right both ways."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

from toy_engines import Toy, random_tensors, update_twice


def in_scratch(w):
    scratch = torch.zeros(8, 6, device=w.device)
    scratch[1:5] = w[:4]
    return torch.cat([scratch[2:], w[:1], w[4:]])


def mutated(w):
    w[1] = 0
    return torch.cat([w, w.new_zeros(0)])


def on_the_host(w):
    if w.device.type != "cpu":
        raise TypeError("unsupported")
    return w


TRACED = {
    "whole": lambda w: w,
    "transposed": lambda w: w.t().contiguous(),
    "flattened": lambda w: w.flatten(),
    "halves swapped": lambda w: torch.cat(w.chunk(2)[::-1]),
    "columns split": lambda w: torch.cat(w.split([1, 5], dim=1)[::-1], dim=1),
    "rotary pairs": lambda w: w.view(2, 2, 2, 6).transpose(1, 2).reshape(8, 6),
    "de-interleaved": lambda w: torch.stack([w[:, ::2], w[:, 1::2]]),
    "interleaved": lambda w: torch.stack(w.chunk(2), dim=1).flatten(0, 1).t().contiguous(),
    "rows gathered": lambda w: w[torch.tensor([4, 5, 6, 7, 0, 1, 2, 3, 3])],
    "columns gathered": lambda w: w.index_select(
        1, torch.cat([torch.arange(k, 6, 2, device=w.device) for k in (0, 1)])
    ),
    "cut inside rows": lambda w: torch.cat([w.flatten()[20:], w.flatten()[:20]]).view(4, 12),
    "padded": lambda w: F.pad(w, (1, 2, 0, 3)),
    "joined with zeros": lambda w: torch.cat([w, torch.zeros(2, 6)]),
    "heads repeated": lambda w: w.view(2, 4, 6).repeat_interleave(2, dim=0),
    "tiled": lambda w: w.repeat(2, 1, 2),
    "cloned as it lies": lambda w: w.t().clone().t().view(-1),
    "moved and widened": lambda w: w.to("cpu", torch.float32),
    "through scratch": lambda w: torch.cat([in_scratch(w), w]),
    "changed in place": lambda w: torch.cat([w.clone(), mutated(w.clone())]),
    "in inference mode": torch.inference_mode()(lambda w: w.t().reshape(3, 16).float()),
}

FALLING_BACK = {
    "arithmetic": (lambda w: w + 1, "computes with it (add)"),
    "arithmetic in place": (lambda w: w.mul_(2), "computes with it (mul_)"),
    "gathered on two axes": (lambda w: w[torch.tensor([2, 0]), torch.tensor([1, 3])], "computes with it (index)"),
    "a branch on values": (lambda w: w if w[0, 0] > 0 else w.t().reshape(8, 6), "reads its values"),
    "a mask": (lambda w: w[w == w].view(8, 6), "computes with it (eq)"),
    "a list": (lambda w: torch.tensor(w.tolist()), "reads its values"),
    "NumPy": (lambda w: torch.from_numpy(w.float().numpy()), "reads its values"),
    "a check of the device": (on_the_host, "raised TypeError on its stand-in"),
    "a lossy cast": (lambda w: w.half(), "casts it from bfloat16 to float16 to float32"),
    "its bytes": (lambda w: w.view(torch.int16), "reinterprets its bytes"),
    "padded with ones": (lambda w: F.pad(w, (0, 1), value=1.0), "fills in the value 1.0"),
    "padded with minus zero": (lambda w: F.pad(w, (0, 1), value=-0.0), "fills in the value -0.0"),
}


def toy_for(transform, shape=(8, 6)):
    """The tensor `odd` goes through `transform`, between two that are plainly copied."""

    def load(model, name, tensor):
        model.get_submodule(name).weight.data.copy_(transform(tensor) if name == "odd" else tensor)

    tensors = random_tensors(torch.bfloat16, first=(3,), odd=shape, last=(3,))
    result = transform(tensors["odd"].clone())
    return Toy(load, first=(3,), odd=result.shape, last=(3,)), tensors


@pytest.mark.parametrize("case", TRACED)
def test_moving_elements_is_traced(case):
    assert update_twice(*toy_for(TRACED[case])).fallback_reasons() == {}


@pytest.mark.parametrize("case", FALLING_BACK)
def test_anything_else_falls_back_alone(case):
    transform, reason = FALLING_BACK[case]
    fallbacks = update_twice(*toy_for(transform)).fallback_reasons()
    assert list(fallbacks) == ["odd"]
    assert reason in fallbacks["odd"]


def test_a_copy_on_another_thread_falls_back():
    def load(model, name, tensor):
        weight = model.get_submodule(name).weight
        if name == "a":
            weight.data.copy_(tensor)
            return
        if "pool" not in vars(model):
            model.pool = ThreadPoolExecutor(1)
        model.pool.submit(weight.data.copy_, tensor).result()

    class Threaded(Toy):
        def load_weights(self, weights):
            super().load_weights(weights)
            if pool := vars(self).pop("pool", None):
                pool.shutdown()

    sink = update_twice(Threaded(load, a=(3,), b=(3,)), random_tensors(a=(3,), b=(3,)))
    assert sink.fallback_reasons() == {"b": "the loader works on other threads"}


def test_too_many_parts_fall_back():
    sink = update_twice(*toy_for(lambda w: torch.cat([w[::2], w[1::2]]), shape=(4000,)))
    assert "more than 1024 parts" in sink.fallback_reasons()["odd"]


@pytest.mark.parametrize("settings", [{"level": 2}, {"check": True}])
@pytest.mark.parametrize("transform", [TRACED["padded"], FALLING_BACK["a list"][0]])
def test_level_2_and_the_check_give_the_same_bits(transform, settings):
    update_twice(*toy_for(transform), **settings)


def random_step(rng, shape):
    """An operation that keeps every element of a tensor of this shape."""
    axis = rng.randrange(len(shape))
    size = shape[axis]
    cut = rng.randint(0, size)
    factor = rng.choice([n for n in range(1, size + 1) if size % n == 0])
    order = rng.sample(range(len(shape)), len(shape))
    return rng.choice(
        [
            lambda w: w.permute(order),
            lambda w: w.unflatten(axis, (factor, -1)),
            lambda w: w.flatten(axis),
            lambda w: w.reshape(-1, factor),
            lambda w: w.clone(),
            lambda w: torch.cat(w.split([cut, size - cut], axis)[::-1], axis),
            lambda w: torch.cat([w.movedim(axis, 0)[1::2], w.movedim(axis, 0)[::2]]),
            lambda w: F.pad(w, (cut % 2, 1)),
        ]
    )


@pytest.mark.parametrize("seed", range(40))
def test_random_chains_of_moves(seed):
    rng = random.Random(seed)
    steps, example = [], torch.zeros(4, 6, 3)
    for _ in range(6):
        steps.append(random_step(rng, example.shape))
        example = steps[-1](example)

    def transform(w):
        for step in steps:
            w = step(w)
        return w

    assert update_twice(*toy_for(transform, shape=(4, 6, 3))).fallback_reasons() == {}
