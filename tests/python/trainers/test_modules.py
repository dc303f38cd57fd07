"""Placements, strides, types and ties, and what is refused."""

import itertools

import pytest
import torch
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

import reshard
from jobs import Job, assert_same_bits, run
from toys import failure_of, module


def counting(*shape, dtype=torch.float32):
    return torch.arange(torch.Size(shape).numel()).view(shape).to(dtype)


def pair(trainer, engine, rank=0, ranks=1):
    """A function that sends the next version, with both sides in this process."""
    sender = reshard.Sender(trainer, "127.0.0.1:0")
    receiver = reshard.Receiver(engine, sender.address, rank=rank, world_size=ranks)
    versions = itertools.count()
    return lambda: (sender.send(next(versions)), receiver.receive())


def alone(test):
    run(Job(lambda rank: test(), distributed=False))


def test_every_pair_of_placements_on_both_sides():
    kinds = [Replicate(), Shard(0), Shard(2), _StridedShard(0, split_factor=2), _StridedShard(2, split_factor=3)]
    placements = list(itertools.product(kinds, repeat=2))

    def both(rank):
        mesh = init_device_mesh("cpu", (2, 2))
        wholes = [counting(*shape) for shape in [(8, 2, 12), (13, 3, 7), (1, 2, 3)] for _ in placements]

        def cut(tensors, shift):
            turns = itertools.islice(itertools.cycle(placements), shift, None)
            return [distribute_tensor(tensor, mesh, next(turns), src_data_rank=None) for tensor in tensors]

        trainer = module(**{f"w{n}": tensor for n, tensor in enumerate(cut(wholes, 0))})
        engine = module(**{f"w{n}": tensor for n, tensor in enumerate(cut([-1 - whole for whole in wholes], 7))})
        pair(trainer, engine, rank, 4)()
        for got, wanted in zip(engine.parameters(), cut(wholes, 7), strict=True):
            assert torch.equal(got.to_local(), wanted.to_local()), got.placements

    run(Job(both, 4))


def test_pipeline_stages_and_submeshes():
    def both(rank):
        pairs = [DeviceMesh("cpu", ranks) for ranks in ([0, 1], [2, 1])]
        tensors = {
            f"cut{n}": distribute_tensor(counting(5, 3) + n, mesh, [Shard(0)], src_data_rank=None)
            for n, mesh in enumerate(pairs)
        }
        trainer = module(**tensors, **{f"stage{rank}": counting(4) + rank})
        wanted = {f"cut{n}": counting(5, 3) + n for n in range(2)} | {f"stage{n}": counting(4) + n for n in range(3)}
        engine = module(**{name: torch.zeros_like(tensor) for name, tensor in wanted.items()})
        pair(trainer, engine, rank, 3)()
        assert_same_bits(engine.state_dict(), wanted)

    run(Job(both, 3))


@pytest.mark.parametrize(
    ("make", "phrase"),
    [
        (lambda mesh, rank: DTensor.from_local(counting(4), mesh, [Partial()]), "w has the placement Partial(sum)"),
        (
            lambda mesh, rank: DTensor.from_local(counting(1 + 2 * rank), mesh, [Shard(0)], shape=(4,), stride=(1,)),
            "w has the local shape [1], but [4] placed as (Shard(dim=0),) gives [2]",
        ),
    ],
    ids=["partial", "cut-by-hand"],
)
def test_dtensor_that_cannot_be_read_in_place(make, phrase):
    def both(rank):
        trainer = module(w=make(init_device_mesh("cpu", (2,)), rank))
        return failure_of(pair(trainer, module(w=torch.zeros(4)), rank, 2))

    (failures,) = run(Job(both, 2))
    assert all(failure.startswith("InputError") and phrase in failure for failure in failures), failures


def test_a_changed_placement_with_the_same_local_shape_is_refused():
    def both(rank):
        mesh = init_device_mesh("cpu", (2,))
        trainer = module(w=distribute_tensor(counting(4), mesh, [Shard(0)]))
        update = pair(trainer, module(w=torch.zeros(4)), rank, 2)
        update()
        trainer.w = torch.nn.Parameter(distribute_tensor(counting(4), mesh, [Shard(0)]))
        update()
        trainer.w = torch.nn.Parameter(distribute_tensor(counting(4), mesh, [_StridedShard(0, split_factor=2)]))
        assert "at first" in failure_of(update)

    run(Job(both, 2))


def test_types_strides_scalars_and_buffers():
    def test():
        types = [torch.bfloat16, torch.float16, torch.float64, torch.int8, torch.int64, torch.bool, torch.complex64]
        wanted = {f"t{n}": counting(3, 5, dtype=dtype) for n, dtype in enumerate([*types, torch.float8_e4m3fn])}
        wanted |= {
            "scalar": torch.tensor(3.0),
            "empty": torch.zeros(0, 4),
            "transposed": counting(4, 6).T,
            "sliced": counting(9, 9)[1::2, 2:5],
            "expanded": counting(1, 3).expand(5, 3),
            "plain": counting(2, 3, 4),
        }
        trainer = module(**wanted)
        engine = module(**{name: torch.empty(t.shape, dtype=t.dtype) for name, t in wanted.items()})
        engine.plain.data = torch.zeros(4, 2, 3).permute(1, 2, 0)
        for side, value in (trainer, 1), (engine, 2):
            side.register_buffer("count", torch.tensor(value))
            side.register_buffer("cache", torch.tensor(value), persistent=False)
        trainer.register_buffer("inv_freq", torch.ones(3))
        pair(trainer, engine)()
        assert_same_bits(engine.state_dict(), wanted | {"count": torch.tensor(1)})
        assert engine.cache == 2

    alone(test)


def tied(tensor):
    parameter = torch.nn.Parameter(tensor)
    return module(embedding=parameter, head=parameter)


def test_ties():
    def test():
        wanted = {"embedding": counting(4), "head": counting(4)}
        zeros = torch.nn.Parameter(torch.zeros(4))
        untied = module(embedding=torch.zeros(4), head=torch.zeros(4))
        for engine in tied(torch.zeros(4)), module(head=zeros, embedding=zeros), untied, module(head=torch.zeros(4)):
            pair(tied(counting(4)), engine)()
            assert_same_bits(engine.state_dict(), {name: wanted[name] for name in engine.state_dict()})

        # A tied engine would serve the wrong head.
        assert "no place for it: head" in failure_of(pair(untied, tied(torch.zeros(4))))

        trainer = tied(counting(4))
        update = pair(trainer, untied)
        update()
        trainer.head = torch.nn.Parameter(trainer.head.clone())
        assert "head was tied to embedding at first" in failure_of(update)

    alone(test)


def retype(model):
    model.w.data = model.w.data.view(torch.int32)


def transpose(model):
    model.w.data = model.w.data.T


def shorten(model):
    model.w.data = model.w.data[:2]


@pytest.mark.parametrize("side", ["source", "target"])
@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        (lambda model: model.w.untyped_storage().resize_(0), "w has been freed or offloaded"),
        (lambda model: setattr(model, "w", torch.nn.Parameter(model.w.to("meta"))), "w is on the device meta"),
        (lambda model: delattr(model, "w"), "w has been removed"),
        (retype, "w is torch.int32 [3, 3], but was described as torch.float32 [3, 3]"),
        (transpose, "w has the strides [1, 3]"),
        (shorten, "w is torch.float32 [2, 3]"),
    ],
    ids=["freed", "meta", "removed", "retyped", "transposed", "shortened"],
)
def test_a_tensor_that_changed_under_its_address_is_refused(side, change, phrase):
    def test():
        models = {"source": module(w=counting(3, 3), b=counting(2)), "target": module(w=counting(3, 3), b=counting(2))}
        update = pair(*models.values())
        update()
        models["source"].b += 1
        before = models[side].w.clone()
        change(models[side])
        assert f"InputError: {side} rank 0: {phrase}" in failure_of(update)
        assert torch.equal(models["target"].b, counting(2))

        models[side].w = torch.nn.Parameter(before)
        update()
        assert torch.equal(models["target"].b, counting(2) + 1)

    alone(test)


@pytest.mark.parametrize(
    ("trainer", "engine", "phrase"),
    [
        (lambda: counting(2, 2).to_sparse(), lambda: counting(2, 2), "w is sparse"),
        (lambda: counting(2, 2), lambda: counting(2, 4)[:, :2], "its elements have gaps or overlap"),
        (lambda: counting(2, 2), lambda: counting(2, 2, dtype=torch.int32), "only F32, BF16 and F16 are cast"),
    ],
)
def test_tensors_that_cannot_be_used(trainer, engine, phrase):
    def test():
        assert phrase in failure_of(pair(module(w=trainer()), module(w=engine())))

    alone(test)


@pytest.mark.parametrize("side", ["source", "target"])
def test_a_module_that_is_replaced_between_updates(side):
    def test():
        models = {name: torch.nn.Sequential(module(w=torch.zeros(4))) for name in ("source", "target")}
        update = pair(*models.values())
        update()
        models[side][0] = module(w=torch.zeros(4))
        models["source"][0].w += 1
        update()
        assert torch.equal(models["target"][0].w, torch.ones(4))

        models[side].append(module(adapter=torch.zeros(4)))
        assert "1.adapter" in failure_of(update)
        del models[side][1]
        models[side][0] = module(w=torch.zeros(5))
        assert "0.w" in failure_of(update)

    alone(test)


@pytest.mark.parametrize("side", ["source", "target"])
def test_a_tensor_that_is_registered_between_updates(side):
    def test():
        models = {name: torch.nn.Linear(2, 2, bias=False) for name in ("source", "target")}
        update = pair(*models.values())
        update()
        models[side].register_buffer("cache", torch.zeros(2), persistent=False)
        update()
        models[side].bias = torch.nn.Parameter(torch.zeros(2))
        assert "bias has been added" in failure_of(update)
        models[side].bias = None
        models[side].register_buffer("count", torch.zeros(2))
        assert "count has been added" in failure_of(update)

    alone(test)


def test_an_engine_that_ties_other_tensors_than_the_trainer_is_refused():
    def test():
        one, other = (torch.nn.Parameter(counting(4) + n) for n in range(2))
        trainer = module(a=one, b=other, head=other)
        one, other = (torch.nn.Parameter(torch.zeros(4)) for _ in range(2))
        assert "head is tied to a in the engine" in failure_of(pair(trainer, module(a=one, b=other, head=one)))

    alone(test)
