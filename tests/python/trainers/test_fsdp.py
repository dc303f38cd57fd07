"""Real FSDP1 and FSDP2 train, and after each step an engine in another job must equal their own gather."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise

import pytest
import torch
import transformers
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    FullyShardedDataParallel,
    MixedPrecision,
    MixedPrecisionPolicy,
    ShardingStrategy,
    fully_shard,
)
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import reshard
from jobs import Job, assert_same_bits, run
from models import build, gathered, held, layers_of, shard, steps, tokens
from toys import failure_of, module

STEPS = 3


def fsdp1(model, **settings):
    policy = ModuleWrapPolicy({type(layers_of(model)[0])})
    return FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=torch.device("cpu"), **settings)


def checkpointed(model):
    kind = type(layers_of(getattr(model, "module", model))[0])
    apply_activation_checkpointing(model, check_fn=lambda module: isinstance(module, kind))
    return model


def compiled(model):
    return torch.compile(model, backend="eager")


def tensor_parallel(model):
    """Cuts the MLPs over the second axis of a 2 x 2 mesh, and returns the first."""
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    plan = {"gate_proj": ColwiseParallel(), "up_proj": ColwiseParallel(), "down_proj": RowwiseParallel()}
    for layer in layers_of(model):
        parallelize_module(layer.mlp, mesh["tp"], plan)
    return mesh["dp"]


def hybrid_mesh():
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))


def last_even_axis(parameter):
    return Shard(parameter.ndim - 1) if parameter.shape[-1] % 2 == 0 else None


# Name: family, ranks, and how the model is wrapped.
TRAINERS = {
    "fsdp2-uneven": ("llama", 3, shard),
    "fsdp2-gpt2-tied": ("gpt2", 3, shard),
    "fsdp2-stacked-experts-empty-shards": ("mixtral", 3, shard),
    "fsdp2-hsdp-buffer": ("deepseek_v3", 4, lambda model: shard(model, mesh=hybrid_mesh())),
    "fsdp2-any-axis": ("qwen3_moe", 2, partial(shard, shard_placement_fn=last_even_axis)),
    "fsdp2-over-tp": ("gemma", 4, lambda model: shard(model, mesh=tensor_parallel(model))),
    "fsdp2-mixed-precision": ("qwen2", 2, partial(shard, mp_policy=MixedPrecisionPolicy(torch.bfloat16))),
    "fsdp2-wrapped": ("qwen3_moe", 2, lambda model: compiled(shard(checkpointed(model), reshard_after_forward=False))),
    "fsdp1": ("llama", 3, fsdp1),
    "fsdp1-gpt2-orig-params": ("gpt2", 3, partial(fsdp1, use_orig_params=True)),
    "fsdp1-stacked-experts": ("deepseek_v3", 3, partial(fsdp1, use_orig_params=True)),
    "fsdp1-tied-wrapped": ("qwen2", 2, lambda model: compiled(checkpointed(fsdp1(model, use_orig_params=True)))),
    "fsdp1-mixed-precision": (
        "deepseek_v3",
        2,
        partial(fsdp1, mixed_precision=MixedPrecision(torch.bfloat16, buffer_dtype=torch.bfloat16)),
    ),
    "fsdp1-hybrid": (
        "qwen3",
        4,
        lambda model: fsdp1(model, device_mesh=hybrid_mesh(), sharding_strategy=ShardingStrategy.HYBRID_SHARD),
    ),
    "fsdp1-over-tp": ("gemma", 4, lambda model: fsdp1(model, device_mesh=tensor_parallel(model), use_orig_params=True)),
    "fsdp1-no-shard": ("gemma", 2, partial(fsdp1, sharding_strategy=ShardingStrategy.NO_SHARD)),
    "ddp": ("gemma", 2, DistributedDataParallel),
}


@pytest.fixture(autouse=True)
def without_compiling(monkeypatch):
    """The wrapper and its names are real, but tracing the model would take most of a minute."""
    monkeypatch.setattr(torch._dynamo.eval_frame, "_stance", torch._dynamo.eval_frame.DynamoStance("force_eager"))


def train(address, family, wrap, before_sending=lambda model: None):
    def trainer(rank):
        model = wrap(build(family))
        states = []
        with reshard.Sender(model, address) as sender:
            assert sender.send(0).version == 0
            states.append(gathered(model))
            for version in steps(model, STEPS):
                before_sending(model)
                sender.send(version)
                states.append(gathered(model))
        return states

    return trainer


def serve(address, make, ranks=1):
    def engine(rank):
        model = make()
        states = []
        with reshard.Receiver(model, address, rank=rank, world_size=ranks) as receiver:
            for version in range(STEPS + 1):
                assert receiver.receive().version == receiver.version == version
                states.append(held(model))
        return states

    return engine


def check(trainers, engines):
    for earlier, later in pairwise(trainers[0]):
        assert sum(not torch.equal(earlier[name], later[name]) for name in later) > len(later) / 2
        assert all(tensor.isfinite().all() for tensor in later.values())
    for states in engines:
        for got, wanted in zip(states, trainers[0], strict=True):
            assert_same_bits(got, {name: tensor.to(got[name].dtype) for name, tensor in wanted.items()})


@pytest.mark.parametrize("case", TRAINERS)
def test_engine_equals_the_gather_after_each_step(case, address):
    family, ranks, wrap = TRAINERS[case]
    dtype = torch.bfloat16 if "mixed" in case else torch.float32
    check(*run(Job(train(address, family, wrap), ranks), Job(serve(address, lambda: build(family, 1, dtype)))))


@pytest.mark.parametrize("family", ["gemma", "mixtral"])
def test_transformers_with_a_tp_plan_is_an_engine(family, address, tmp_path):
    run(Job(lambda rank: build(family, 1).save_pretrained(tmp_path), distributed=False))

    def load(folder):
        parallel = transformers.DistributedConfig(tp_plan="auto")
        model = transformers.AutoModelForCausalLM.from_pretrained(
            folder, distributed_config=parallel, dtype=torch.bfloat16
        )
        assert sum(isinstance(parameter, DTensor) for parameter in model.parameters()) > 8
        return model

    def engine(rank):
        model = load(tmp_path)
        with reshard.Receiver(model, address, rank=rank, world_size=2) as receiver:
            for _ in range(STEPS + 1):
                receiver.receive()
        # transformers' own loader is the oracle for its packed shards.
        torch.distributed.barrier()
        fresh = load(tmp_path / "trained")
        got, wanted = ({n: getattr(t, "_local_tensor", t) for n, t in m.state_dict().items()} for m in (model, fresh))
        assert_same_bits(got, wanted)

    def trainer(rank):
        model = shard(build(family))
        with reshard.Sender(model, address) as sender:
            sender.send(0)
            for version in steps(model, STEPS):
                state = gathered(model)
                if rank == 0 and version == STEPS:
                    plain = build(family)
                    plain.load_state_dict(state)
                    plain.save_pretrained(tmp_path / "trained")
                sender.send(version)

    run(Job(trainer, 3), Job(engine, 2))


def test_fsdp2_over_tp_with_rows_that_neither_divides():
    def both(rank):
        mesh = init_device_mesh("cpu", (3, 2), mesh_dim_names=("dp", "tp"))

        def linears(seed):
            torch.manual_seed(seed)
            return torch.nn.Sequential(*(torch.nn.Linear(2, rows) for rows in range(1, 20)))

        def cut(model):
            return fully_shard(parallelize_module(model, mesh["tp"], {"*": ColwiseParallel()}), mesh=mesh["dp"])

        # There and back, so that both the source and the sink are cut that way.
        middle, last = cut(linears(1)), linears(2)
        for trainer, engine in (linears(0), middle), (middle, last):
            sender = reshard.Sender(trainer, "127.0.0.1:0")
            with sender, reshard.Receiver(engine, sender.address, rank=rank, world_size=6):
                sender.send(1)
        assert_same_bits(last.state_dict(), linears(0).state_dict())
        for got, wanted in zip(middle.parameters(), cut(linears(0)).parameters(), strict=True):
            assert torch.equal(got.to_local(), wanted.to_local())

    run(Job(both, 6))


def forward_only(model):
    model(tokens(0))


def move_fsdp2(model):
    """As offloading does: new memory for every shard, and the old is overwritten."""
    old = [parameter.to_local() for parameter in model.parameters()]
    model._apply(torch.clone)
    with torch.no_grad():
        for tensor in old:
            tensor.fill_(torch.nan)


def move_fsdp1(model):
    for handle in model._all_handles:
        old = handle.flat_param.data
        handle.flat_param.data = handle.flat_param._local_shard = old.clone()
        old.fill_(torch.nan)


def rebind_originals(model):
    for parameter in model.parameters():
        parameter.data = parameter.data * 0.5


def start_a_gather(model):
    for layer in layers_of(model):
        layer.unshard(async_op=True)


@pytest.mark.parametrize(
    ("wrap", "disturb"),
    [
        (shard, forward_only),
        (partial(shard, reshard_after_forward=False), forward_only),
        (shard, move_fsdp2),
        (shard, start_a_gather),
        (partial(fsdp1, sharding_strategy=ShardingStrategy.SHARD_GRAD_OP, use_orig_params=True), forward_only),
        (fsdp1, move_fsdp1),
        (partial(fsdp1, use_orig_params=True), rebind_originals),
    ],
    ids=["root-gathered", "all-gathered", "moved", "gathering", "fsdp1-gathered", "fsdp1-moved", "fsdp1-rebound"],
)
def test_shards_are_found_whatever_happened_since_the_step(wrap, disturb, address):
    check(*run(Job(train(address, "qwen2", wrap, disturb), 2), Job(serve(address, lambda: build("qwen2", 1)))))


def test_engine_in_the_trainers_processes(address):
    def both(rank):
        model = shard(build("qwen3_moe"))
        engine = shard(build("qwen3_moe", 1, torch.bfloat16), shard_placement_fn=last_even_axis)
        sender = reshard.Sender(model, address)
        receiver = reshard.Receiver(engine, address, rank=rank, world_size=2)
        for version in steps(model):
            report = sender.send(version=version)
            assert receiver.receive() == report
            assert_same_bits(held(engine), {name: tensor.bfloat16() for name, tensor in gathered(model).items()})

    run(Job(both, 2))


def test_fsdp1_widens_a_buffer_after_the_first_update(address):
    def make():
        model = torch.nn.Linear(4, 4)
        model.register_buffer("scores", torch.zeros(4))
        return model.bfloat16()

    def both(rank):
        precision = MixedPrecision(torch.bfloat16, buffer_dtype=torch.float32)
        model = FullyShardedDataParallel(make(), device_id=torch.device("cpu"), mixed_precision=precision)
        engine = make()
        with reshard.Sender(model, address) as sender, reshard.Receiver(engine, address):
            sender.send(0)
            with torch.no_grad():
                model(torch.ones(4))
            assert model.scores.add_(0.1).dtype == torch.float32
            sender.send(1)
        assert_same_bits(held(engine), model.state_dict())

    run(Job(both))


def test_a_buffer_that_outgrows_its_first_type_is_refused(address):
    def both(rank):
        engine, model = (module(weight=torch.nn.Parameter(torch.ones(4).half())) for _ in range(2))
        for one in engine, model:
            one.register_buffer("scores", torch.zeros(4).half())
        wrapped = FullyShardedDataParallel(model, device_id=torch.device("cpu"))
        with reshard.Sender(wrapped, address) as sender, reshard.Receiver(engine, address):
            sender.send(0)
            model.scores = torch.full((4,), 1e5)
            assert "scores has the value 100000" in failure_of(lambda: sender.send(1))
        assert not engine.scores.any()

    run(Job(both))


def test_fsdp1_runs_its_first_forward_during_the_first_update(address):
    def both(rank):
        precision = MixedPrecision(torch.bfloat16, buffer_dtype=torch.bfloat16)
        model = fsdp1(build("deepseek_v3"), mixed_precision=precision)
        engine = build("deepseek_v3", 1)
        sender = reshard.Sender(model, address)

        def receive(*_):
            with ThreadPoolExecutor() as pool:
                pool.submit(lambda: reshard.Receiver(engine, address, rank=rank, world_size=2).receive()).result()

        model.lm_head.register_forward_hook(receive)
        sending = sender.send(0, blocking=False)
        forward_only(model)
        sending.result()
        assert_same_bits(held(engine), build("deepseek_v3").state_dict())

    run(Job(both, 2))
