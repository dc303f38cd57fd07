"""The drop-in for verl's get_named_tensor_buckets, beside the real one."""

import asyncio
import random

import pytest
import torch
from verl.workers.rollout.sglang_rollout import utils as verl

from reshard import InputError
from reshard.sglang import get_named_tensor_buckets, update_weights


def buckets(function, *arguments, **keywords):
    async def collect():
        return [bucket async for bucket in function(*arguments, **keywords)]

    return asyncio.run(collect())


def names(*arguments, **keywords):
    return [[name for name, _ in bucket] for bucket in buckets(*arguments, **keywords)]


async def slowly(items):
    for item in items:
        yield item


@pytest.mark.parametrize("feed", [iter, slowly])
def test_the_buckets_are_verls(feed):
    generator = random.Random(0)
    for _ in range(100):
        labels = [f"layers.{n}.weight" for n in range(generator.randrange(8))]
        labels += [f"layers.{n}.{part}" for n in range(generator.randrange(3)) for part in ("x.a", "x.b", "x.c")]
        generator.shuffle(labels)
        dtypes = [torch.uint8, torch.bfloat16, torch.float32]
        tensors = [(label, torch.ones(generator.randrange(6), dtype=generator.choice(dtypes))) for label in labels]
        limit, fused = generator.randrange(1, 40), generator.choice([(), ((".x.a", ".x.b", ".x.c"),)])
        ours, theirs = (
            names(function, feed(tensors), limit, fusion_groups=fused)
            for function in (get_named_tensor_buckets, verl.get_named_tensor_buckets)
        )
        assert ours == theirs


@pytest.mark.parametrize("function", [get_named_tensor_buckets, verl.get_named_tensor_buckets])
def test_both_copy_only_views_and_refuse_the_same(function):
    own, base = torch.ones(4), torch.ones(8)
    [[(_, first), (_, second)]] = buckets(function, [("own", own), ("view", base[:2])], 100)
    assert first is own
    assert second.untyped_storage().nbytes() == 8
    with pytest.raises(ValueError, match="greater than 0, got 0"):
        buckets(function, [], 0)
    with pytest.raises(ValueError, match="never"):
        buckets(function, [("x.a", own)], 100, fusion_groups=((".a", ".b"),))


@pytest.mark.parametrize(
    "modules",
    [
        ("q_a_proj", "kv_a_proj_with_mqa"),
        ("indexer.wk", "indexer.weights_proj"),
        ("wq_a", "wkv"),
        ("indexer.compressor.wkv", "indexer.compressor.wgate"),
    ],
)
def test_what_sglang_joins_shares_a_bucket_however_small(modules):
    q, kv = (f"layers.0.self_attn.{module}.weight" for module in modules)
    tensors = [(name, torch.ones(4)) for name in (q, "norm", kv, "head")]
    assert names(get_named_tensor_buckets, tensors, 1) == [["norm"], [q, kv], ["head"]]
    assert names(get_named_tensor_buckets, tensors[1:], 1) == [["norm"], ["head"], [kv]]


def test_a_bad_size_is_refused_before_the_engines_are_looked_at():
    with pytest.raises(InputError, match="bucket_megabytes must be greater than 0"):
        update_weights([], None, 1, bucket_megabytes=0)
