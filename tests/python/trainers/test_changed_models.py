"""What is done to a model between two updates is followed, or refused before the engine is touched."""

import itertools
from functools import partial

import peft
import pytest
import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, ShardingStrategy, fully_shard
from torch.nn.utils import parametrizations, parametrize, prune

import reshard
from jobs import Job, assert_same_bits, run
from toys import alone, failure_of, module

INPUT = torch.linspace(-1, 1, 14).view(2, 7)
FSDP = partial(FullyShardedDataParallel, device_id=torch.device("cpu"))


def net(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(*(nn.Linear(7, 7) for _ in range(3)))


def config(**settings):
    return peft.LoraConfig(**{"r": 2, "target_modules": ["0", "1"], "init_lora_weights": False} | settings)


def pair(trainer, engine, rank=0, ranks=1, staged=False, **settings):
    """A function that brings the engine up to date, with both sides in this process."""
    sender = reshard.Sender(trainer, "127.0.0.1:0", **settings)
    receiver = reshard.Receiver(engine, sender.address, rank=rank, world_size=ranks, staged=staged)
    versions = itertools.count()
    return lambda: (sender.send(next(versions)), receiver.receive(), staged and receiver.swap())


def assert_same_outputs(engine, wanted):
    torch.testing.assert_close(engine(INPUT), wanted, atol=1e-5, rtol=1e-5)


def relora(model, name="default", **settings):
    return peft.get_peft_model(model.merge_and_unload(), config(**settings), adapter_name=name)


def add_again(model):
    model.add_adapter("spare", config())
    model.delete_adapter("default")
    model.add_adapter("default", config(lora_alpha=3))
    model.set_adapter("default")


def switch(model, **settings):
    model.add_adapter("other", config(lora_alpha=5, **settings))
    model.set_adapter("other")


def switch_while_merged(model):
    model.merge_adapter()
    model.add_adapter("other", config())
    model.base_model.model[0].set_adapter("other")


FOLLOWED = {
    "relora": relora,
    "relora with another name and scale": partial(relora, name="next", lora_alpha=1, use_rslora=True),
    "unloaded": lambda model: peft.get_peft_model(model.unload(), config()),
    "deleted and added": add_again,
    "switched": switch,
    "switched while merged": switch_while_merged,
    "one that is not active": lambda model: model.add_adapter("idle", config(r=3)),
    "scaled": lambda model: model.base_model.model[1].set_scale("default", 0.25),
    "a frozen matrix": lambda model: model.base_model.model[2].weight.data[3, 3].add_(1),
}


def names_received(sender, receiver):
    sending = sender.send(1, blocking=False)
    try:
        return [name for group in receiver.receive() for name, _ in group]
    finally:
        sending.result()


@pytest.mark.parametrize("change", FOLLOWED)
def test_lora_is_followed(change):
    def test():
        base, engine = net(), net(1)
        model = peft.get_peft_model(base, config())
        update = pair(model, engine)
        update()
        FOLLOWED[change](model)
        for _ in range(2):
            update()
            assert_same_outputs(engine, base(INPUT))
            for parameter in base.parameters():
                parameter.data.mul_(1.1 if parameter.requires_grad else 1)

    alone(test)


@pytest.mark.parametrize(
    ("change", "lora", "phrase"),
    [
        (lambda model: model.merge_and_unload(), "merged", "0.weight.lora_A has been removed"),
        (partial(relora, r=3), "merged", "has changed since it was connected, at"),
        (partial(relora, target_modules=["0", "1", "2"]), "merged", "2.weight.lora_A has been added"),
        (partial(relora, use_dora=True), "merged", "only plain LoRA"),
        (partial(switch, target_modules=["0"]), "merged", "1.weight.lora_A has been removed"),
        (relora, "adapters", "its base may have changed"),
        (switch, "adapters", "the scale of 0.weight was 4 and is now 2.5"),
    ],
    ids=["unloaded", "rank", "more layers", "DoRA", "fewer layers", "alone, new base", "alone, new scale"],
)
def test_lora_that_cannot_be_followed_is_refused(change, lora, phrase):
    def test():
        model = peft.get_peft_model(net(), config())
        sender = reshard.Sender(model, "127.0.0.1:0", lora=lora)
        receiver = reshard.TensorReceiver(sender.address)
        update = partial(names_received, sender, receiver)

        assert update()
        change(model)
        for _ in range(2):
            assert phrase in failure_of(update)

    alone(test)


@pytest.mark.parametrize(
    "settings",
    [
        {"use_orig_params": True},
        {},
        {"use_orig_params": True, "mixed_precision": MixedPrecision(torch.bfloat16)},
        {"use_orig_params": True, "sharding_strategy": ShardingStrategy.NO_SHARD},
    ],
    ids=["orig", "flat", "mixed", "no shard"],
)
def test_fsdp1_is_read_as_it_is_within_summon_full_params(settings):
    def both(rank):
        lora, engine = peft.get_peft_model(net(), config()).requires_grad_(), net(1)
        wanted, model = lora(INPUT), FSDP(lora, **settings)
        update = pair(model, engine, rank, 3)
        for _ in range(2):  # It first connects within.
            with FullyShardedDataParallel.summon_full_params(model):
                lora.merge_adapter()
                update()
                lora.unmerge_adapter()
            assert_same_outputs(engine, wanted)
            update()
            assert_same_outputs(engine, wanted)
            model(INPUT).sum().backward()
        with FullyShardedDataParallel.summon_full_params(model, writeback=False):
            lora.base_model.model[2].bias.data += 1
            update()
        assert_same_outputs(engine, wanted + 1)
        if "sharding_strategy" not in settings:
            with FullyShardedDataParallel.summon_full_params(model, writeback=False, rank0_only=True):
                assert "rank0_only=True" in failure_of(update)

    run(Job(both, 3))


def test_fsdp1_with_other_memory_or_modules():
    def both(rank):
        model, engine = FSDP(net()), net(1)
        update = pair(model, engine, rank, 2)
        model(INPUT).sum().backward()
        update()
        (flat,) = model.parameters()
        flat.data = flat.data * 2
        update()
        assert_same_bits(engine.state_dict(), {name: 2 * tensor for name, tensor in net().state_dict().items()})
        model.module[1] = nn.Identity()
        assert "1 was replaced or removed after FSDP flattened it" in failure_of(update)

        lora = peft.get_peft_model(net(), config())
        model = FSDP(lora, use_orig_params=True, sharding_strategy=ShardingStrategy.SHARD_GRAD_OP)
        update = pair(model, engine, rank, 2)
        wanted = model(INPUT)
        update()
        assert_same_outputs(engine, wanted)
        lora.merge_adapter()
        assert "left it gathered" in failure_of(update)

    run(Job(both, 2))


def merge(model):
    """As PEFT did before it came to reshard first."""
    model.base_model.merge_adapter()


@torch.no_grad()
def edit(model, through_data):
    weight = model.base_model.model[2].weight
    (weight.data if through_data else weight).add_(1)


@pytest.mark.parametrize(
    ("is_forward", "change"),
    [
        (False, merge),
        (True, merge),
        (False, partial(edit, through_data=True)),
        (True, partial(edit, through_data=False)),
    ],
    ids=["unshard, merge", "forward, merge", "unshard, edit", "forward, edit"],
)
def test_fsdp2_refuses_a_change_to_a_gathered_parameter(is_forward, change):
    def both(rank):
        model, engine = fully_shard(peft.get_peft_model(net(), config()), reshard_after_forward=False), net(1)
        update = pair(model, engine, rank, 2)
        gather = torch.no_grad()(partial(model, INPUT)) if is_forward else model.unshard
        gather()
        update()
        assert_same_outputs(engine, peft.get_peft_model(net(), config())(INPUT))
        gather()
        change(model)
        assert "weight differs from its shard" in failure_of(update)

    run(Job(both, 2))


def test_fsdp2_may_step_after_a_forward_that_left_it_gathered():
    def both(rank):
        model, plain, engine = fully_shard(net(), reshard_after_forward=False), net(), net(1)
        for one in model, plain:
            optimizer = torch.optim.SGD(one.parameters(), lr=0.1)
            one(INPUT).sum().backward()
            with torch.no_grad():
                one(INPUT)
            optimizer.step()
        pair(model, engine, rank, 2)()
        assert_same_outputs(engine, plain(INPUT))

    run(Job(both, 2))


def reorder(model):
    weight = model[0]._parameters.pop("weight")
    model[0].weight = nn.Parameter(weight + 1)
    model[1] = nn.Linear(7, 7)


def new_table(model):
    model[0]._parameters = {name: nn.Parameter(tensor + 1) for name, tensor in model[0]._parameters.items()}


def exchange(model):
    model[0], model[2] = model[2], model[0]


def exchange_names(model):
    model._modules = dict(zip("210", model._modules.values(), strict=True))


def parametrize_and_undo(model):
    parametrize.remove_parametrizations(parametrizations.weight_norm(model[1]), "weight")


@pytest.mark.parametrize("side", ["source", "target"])
def test_modules_and_tables_that_are_replaced_are_followed(side):
    def test():
        for change in reorder, new_table, exchange, exchange_names, parametrize_and_undo:
            models = {"source": net(), "target": net(1)}
            update = pair(*models.values())
            update()
            change(models[side])
            update()
            assert_same_bits(models["target"].state_dict(), models["source"].state_dict())

    alone(test)


def persist(model):
    model[0].register_buffer("cache", model[0].cache)


def conjugate(model):
    model[0].phase = model[0].phase.conj()


def negate(model):
    model[0].strided = model[0].complex.conj().imag


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        (lambda model: model[0].add_module("extra", nn.Linear(1, 1)), "0.extra.bias has been added"),
        (lambda model: parametrizations.weight_norm(model[1]), "1.weight has been removed"),
        (lambda model: prune.identity(model[1], "bias"), "1.bias has been removed"),
        (persist, "0.cache has been added"),
        (conjugate, "0.phase is sparse, quantised, nested, conjugated or negated"),
        (negate, "0.strided is sparse, quantised, nested, conjugated or negated"),
        (lambda model: model[0].strided.untyped_storage().resize_(0), "0.strided has been freed"),
    ],
    ids=["child of a leaf", "parametrized", "pruned", "persistent", "conjugated", "negated", "freed and strided"],
)
def test_a_trainer_that_has_become_another_model_is_refused(change, phrase):
    def test():
        trainer, engine = net(), net(1)
        for model in trainer, engine:
            model[0].register_buffer("cache", torch.ones(2), persistent=False)
            model[0].register_buffer("phase", torch.full((2,), 1j))
            model[0].complex = torch.full((2,), 1j)
            model[0].register_buffer("strided", model[0].complex.imag if model is trainer else torch.zeros(2))
        update = pair(trainer, engine)
        update()
        change(trainer)
        assert phrase in failure_of(update)

    alone(test)


def tie(model):
    model[1].weight = model[0].weight


def transpose(model):
    model[1].weight = nn.Parameter(model[0].weight.data.T)


def overlap(model):
    flat = torch.zeros(97)
    model[0].weight.data, model[1].weight.data = flat[:49].view(7, 7), flat[48:].view(7, 7)


def within(model):
    model[2].bias.data = model[0].weight.data[3]


def expand(model):
    model[1].weight.data = torch.zeros(7).expand(7, 7)


def fold(model):
    """It spans as many elements as it has."""
    model[1].weight.data = torch.zeros(49).as_strided((7, 7), (8, 0))


@pytest.mark.parametrize("is_connected", [False, True], ids=["before", "after"])
def test_a_staged_engine_whose_weights_share_memory_is_refused(is_connected):
    def test():
        for change in tie, transpose, overlap, within, expand, fold:
            update = pair(net(), engine := net(1), staged=True)
            if is_connected:
                update()
            change(engine)
            before = {name: tensor.clone() for name, tensor in engine.state_dict().items()}
            assert failure_of(update).startswith("InputError"), change
            assert_same_bits(engine.state_dict(), before)

    alone(test)


def test_a_staged_delta_repairs_what_the_engine_wrote_before_the_swap():
    def test():
        trainer, engine = module(w=torch.ones(1 << 16)), module(w=torch.zeros(1 << 16))
        sender = reshard.Sender(trainer, "127.0.0.1:0", options=reshard.Options(delta=True))
        receiver = reshard.Receiver(engine, sender.address, staged=True)
        for version in range(3):
            trainer.w[version] = 5
            sender.send(version)
            receiver.receive()
            engine.w[777] = 3
            receiver.swap()
            assert torch.equal(engine.w, trainer.w)

    alone(test)


@pytest.mark.parametrize("wrapper", ["plain", "fsdp1", "fsdp2"])
def test_adapters_alone_are_refused_once_the_base_has_changed(wrapper):
    def test(rank):
        model = peft.get_peft_model(net(), config())
        if wrapper == "fsdp1":
            model = FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)
        elif wrapper == "fsdp2":
            fully_shard(model)
        sender = reshard.Sender(model, "127.0.0.1:0", lora="adapters")
        receiver = reshard.TensorReceiver(sender.address, rank=rank, world_size=2)
        update = partial(names_received, sender, receiver)

        @torch.no_grad()
        def scale(part):
            for name, parameter in model.named_parameters():
                if part in name:
                    parameter.mul_(1.01)

        assert update()
        scale("lora_")
        model.state_dict()
        if wrapper == "plain":
            model.merge_adapter()
            model.unmerge_adapter()
            for parameter in model.parameters():
                parameter.data = parameter.data.clone()
        assert update()
        scale("1.base_layer.weight")
        assert "1.weight has changed since the first update" in failure_of(update)

    run(Job(test, 2))


def unfreeze(model):
    model.base_model.model[2].requires_grad_(True)


@pytest.mark.parametrize(
    ("settings", "change", "phrase"),
    [
        ({"init_lora_weights": "pissa"}, id, "'pissa' of default may have changed the base"),
        ({"init_lora_weights": "olora"}, id, "'olora' of default may have changed the base"),
        ({}, unfreeze, "2.weight is trained"),
        ({}, lambda model: model.base_model.model[0].set_scale("default", 3), "0.weight was 4 and is now 12"),
    ],
    ids=["pissa", "olora", "a trained layer", "a scale"],
)
def test_adapters_alone_that_never_fitted_the_engines_base_are_refused(settings, change, phrase):
    def test():
        model = peft.get_peft_model(net(), config(**settings))
        sender = reshard.Sender(model, "127.0.0.1:0", lora="adapters")
        change(model)
        assert phrase in failure_of(partial(names_received, sender, reshard.TensorReceiver(sender.address)))

    alone(test)


def test_a_module_within_an_fsdp2_root_is_read_and_written_in_its_shards():
    def test(rank):
        trainer, engine = (fully_shard(nn.Sequential(net(seed), nn.Linear(7, 1))) for seed in (0, 1))
        optimizer = torch.optim.SGD(trainer.parameters(), lr=0.1)
        trainer(INPUT).sum().backward()
        with torch.no_grad():  # This leaves both roots gathered.
            trainer(INPUT), engine(INPUT)
        optimizer.step()
        pair(trainer[0], engine[0], rank, 2)()
        trainer.reshard(), engine.reshard()
        for got, wanted in zip(engine[0].parameters(), trainer[0].parameters(), strict=True):
            assert torch.equal(got.full_tensor(), wanted.full_tensor())

    run(Job(test, 2))


@pytest.mark.parametrize("use_orig_params", [False, True])
def test_a_module_within_an_fsdp1_unit_is_refused(use_orig_params):
    def test(rank):
        wrap = partial(FullyShardedDataParallel, device_id=torch.device("cpu"), use_orig_params=use_orig_params)
        inner = nn.Sequential(nn.Linear(7, 7), nn.Sequential(wrap(nn.Linear(7, 7))))
        outer = wrap(nn.Sequential(inner))
        for part in outer.module, inner, inner[1]:
            sender = reshard.Sender(part, "127.0.0.1:0")
            update = partial(names_received, sender, reshard.TensorReceiver(sender.address, rank=rank, world_size=2))
            if part is inner[1]:
                assert sorted(update()) == ["0.bias", "0.weight"]
            else:
                assert "belongs to an FSDP wrapper around this module" in failure_of(update)

    run(Job(test, 2))
