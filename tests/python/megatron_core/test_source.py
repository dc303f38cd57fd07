"""What the source does when the trainer's memory changes under it, and what it refuses."""

import copy
import functools
import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from megatron.core.transformer.moe import experts
from torch._dynamo.eval_frame import OptimizedModule

import reshard
from cpu_training import TOKENS, Trainer, model_folder, read_config
from jobs import Job, assert_same_bits, run
from reshard._trainers.megatron import MegatronSource, is_megatron


def on_ranks(count):
    """Runs a test in forked ranks, since Megatron's state is global."""

    def decorate(test):
        @functools.wraps(test)
        def forked(**arguments):
            run(Job(lambda _: test(**arguments), count))

        return forked

    return decorate


def source_of(chunks, model, **changes):
    return MegatronSource(chunks, json.dumps(read_config(model) | changes))


def hub_of(source):
    """Reads the pieces of a rank that has the whole model."""
    tensors, hub = source.acquire(0), {}
    for buffer, tensor in zip(source.describe(), tensors, strict=True):
        assert (tensor.dtype, tensor.shape, tensor.is_contiguous()) == (buffer.dtype, buffer.shape, True)
        for piece in buffer.pieces:
            whole = hub.setdefault(piece.name, torch.full(piece.shape, torch.nan, dtype=buffer.dtype))
            held = tensor.detach().as_strided(
                [*map(len, piece.box)], piece.strides, tensor.storage_offset() + piece.offset
            )
            whole[tuple(slice(axis.start, axis.stop) for axis in piece.box)] = held
    return hub


def assert_reads(source, trainer, wanted):
    assert_same_bits(trainer.as_megatron(hub_of(source), wanted), wanted)


def assert_refused(source, message):
    with pytest.raises(reshard.InputError, match=message):
        hub_of(source)


def offload_as_megatron(chunk):
    for flat in chunk.buffers + chunk.expert_parallel_buffers:
        # On CPU, the first copy is the pin_memory() that the trainer stands in for.
        flat.offload_to_cpu()


def offload_as_verl(chunk):
    for flat in chunk.buffers + chunk.expert_parallel_buffers:
        flat.param_data.cpu_data = flat.param_data.clone()
        flat.param_data.untyped_storage().resize_(0)


def reload(chunk):
    for flat in chunk.buffers + chunk.expert_parallel_buffers:
        flat.reload_from_cpu()
        if hasattr(flat.param_data, "cpu_data"):
            flat.param_data.untyped_storage().resize_(flat.param_data.nbytes)
            flat.param_data.copy_(flat.param_data.cpu_data)


def test_recognising_a_model_does_not_import_megatron():
    check = "import sys, reshard._trainers.megatron as m; "
    check += "assert not (m.is_megatron([m.nn.ReLU()]) or 'megatron' in sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)


@on_ranks(1)
def test_chunks_are_read_in_place_through_any_wrappers():
    trainer = Trainer("qwen2")
    (chunk,), (gpt,), wanted = trainer.chunks, trainer.bare, trainer.gather()
    gpt.decoder.layers[1] = OptimizedModule(gpt.decoder.layers[1], torch._dynamo.disable())
    for model in (gpt, chunk, [chunk], (chunk.module,), OptimizedModule(chunk, torch._dynamo.disable())):
        assert is_megatron(model)
        source = source_of(model, "qwen2")
        assert_reads(source, trainer, wanted)
        assert {*map(id, source.acquire(0))} == {*map(id, gpt.parameters())}
        assert source.aliases() == {"lm_head.weight": "model.embed_tokens.weight"}
    assert not any(map(is_megatron, ([], [chunk, torch.nn.Identity()], torch.nn.Identity(), source)))


@on_ranks(1)
def test_tensors_and_modules_may_be_replaced_but_not_added():
    trainer = Trainer("glm4_moe")
    source, layer = source_of(trainer.chunks, "glm4_moe"), trainer.bare[0].decoder.layers[1]
    assert_reads(source, trainer, trainer.gather())
    layer.self_attention.linear_qkv.weight.data = layer.self_attention.linear_qkv.weight + 1
    layer.input_layernorm.weight = torch.nn.Parameter(layer.input_layernorm.weight + 1)
    layer.mlp.router.expert_bias = layer.mlp.router.expert_bias + 1 + 2**-12
    with mock.patch.object(trainer.bare[0], "sharded_state_dict", None):
        assert_reads(source, trainer, trainer.gather())
    layer.input_layernorm = copy.deepcopy(layer.input_layernorm)
    layer.input_layernorm.weight.data += 1
    assert_reads(source, trainer, trainer.gather())
    layer.input_layernorm._parameters = {"weight": torch.nn.Parameter(layer.input_layernorm.weight + 1)}
    assert_reads(source, trainer, trainer.gather())
    layer.mlp.gain = torch.nn.Parameter(torch.ones(1))
    assert_refused(source, "decoder.layers.1.mlp.gain")
    del layer.mlp.gain
    layer.input_layernorm.register_buffer("count", torch.ones(1))
    assert_refused(source, "decoder.layers.1.input_layernorm.count was added")
    layer.input_layernorm = torch.nn.RMSNorm(14)
    assert_refused(source, "decoder.layers.1.input_layernorm.weight has another type, shape or place")


@on_ranks(2)
def test_a_chunk_without_its_wrappers_is_still_gathered():
    trainer = Trainer("mistral", "dp=2", distributed=True, overlap=True)
    source = source_of(trainer.bare, "mistral")
    for _ in range(2):
        trainer.step()
        hub = hub_of(source)
        wanted = trainer.gather()
        assert_same_bits(trainer.as_megatron(hub, wanted), wanted)


@pytest.mark.parametrize("settings", [{}, {"distributed": True}, {"distributed": True, "overlap": True}], ids=str)
@on_ranks(2)
def test_a_step_or_an_offload_during_a_send_fails_it_and_a_forward_pass_does_not(settings):
    trainer = Trainer("mistral", "dp=2", **settings)
    trainer.step()
    sender = reshard.Sender(trainer.chunks, "127.0.0.1:0", config=model_folder("mistral"))
    engine = ThreadPoolExecutor(1)
    receiver = engine.submit(reshard.TensorReceiver, sender.address, rank=dist.get_rank(), world_size=2).result()

    def send_around(action):
        sending = sender.send(1, blocking=False)
        action()
        received = engine.submit(lambda: {name: t.clone() for group in receiver.receive() for name, t in group})
        received.exception()
        sending.result()
        return received.result()

    hub = send_around(lambda: trainer.logits(torch.arange(TOKENS)[None]))
    wanted = trainer.gather()
    assert_same_bits(trainer.as_megatron(hub, wanted), wanted)
    with pytest.raises(reshard.InputError, match="took a step"):
        send_around(trainer.step)
    if settings:
        with pytest.raises(reshard.InputError, match="was freed"):
            send_around(lambda: offload_as_megatron(trainer.chunks[0]))


@pytest.mark.parametrize("offload", [offload_as_megatron, offload_as_verl])
@on_ranks(1)
def test_offloaded_weights_are_read_from_the_host_copy_and_only_then(offload):
    trainer = Trainer("glm4_moe", distributed=True)
    (chunk,), source = trainer.chunks, source_of(trainer.chunks, "glm4_moe")
    for _ in range(2):
        wanted = trainer.gather()
        offload(chunk)
        assert_reads(source, trainer, wanted)
        reload(chunk)
        trainer.step()
        assert_reads(source, trainer, trainer.gather())


@on_ranks(1)
def test_offloaded_weights_need_exactly_one_host_copy():
    trainer = Trainer("mistral", distributed=True)
    (chunk,), source = trainer.chunks, source_of(trainer.chunks, "mistral")
    offload_as_verl(chunk)
    (flat,) = chunk.buffers
    flat.param_data_cpu = flat.param_data.cpu_data
    assert_refused(source, "two host copies")
    flat.param_data_cpu = flat.param_data.cpu_data = None
    assert_refused(source, "embedding.word_embeddings.weight is offloaded")


@on_ranks(2)
def test_an_overlapped_gather_is_finished_from_any_state():
    trainer = Trainer("mistral", "dp=2", distributed=True, overlap=True)
    (chunk,), source = trainer.chunks, source_of(trainer.chunks, "mistral")

    trainer.step()
    chunk.start_param_sync()
    assert chunk.bucket_groups[0].param_gather_handle is not None
    hub, wanted = hub_of(source), trainer.gather()
    assert_same_bits(trainer.as_megatron(hub, wanted), wanted)

    # An update between the backward pass and the step must not make the next forward pass skip its gather.
    trainer.step(before_optimizer=lambda: hub_of(source))
    logits = trainer.logits(torch.arange(TOKENS)[None])
    trainer.gather()
    assert torch.equal(trainer.logits(torch.arange(TOKENS)[None]), logits)

    trainer.step()
    offload_as_verl(chunk)
    assert_refused(source, "offloaded before overlap_param_gather had gathered them")
    reload(chunk)
    wanted = trainer.gather()
    offload_as_verl(chunk)
    assert_reads(source, trainer, wanted)


def fuse_norm(owner, norm, linear):
    linear.layer_norm_weight = getattr(owner, norm).weight
    setattr(owner, norm, torch.nn.Identity())


def group_experts(sequential):
    """Gives a SequentialMLP's weights the names that they have in a TEGroupedMLP, whose records are the same."""
    records = sequential.sharded_state_dict
    for linear in ("linear_fc1", "linear_fc2"):
        weights = {f"weight{j}": getattr(expert, linear).weight for j, expert in enumerate(sequential.local_experts)}
        sequential.add_module(linear, torch.nn.ParameterDict(weights))

    def renamed(*arguments, **options):
        named = records(*arguments, **options).items()
        return {re.sub(r"local_experts\.(\d+)\.(.*)", r"\2\1", name): record for name, record in named}

    sequential.sharded_state_dict = renamed


@pytest.mark.parametrize("model", ["qwen3_moe", "deepseek_v3"])
@on_ranks(1)
def test_transformer_engines_names(model):
    """TransformerEngine needs a GPU, so the local spec's parameters are moved to where it has them."""
    trainer = Trainer(model)
    wanted = trainer.gather()
    for layer in trainer.bare[0].decoder.layers:
        attention = layer.self_attention
        if model == "deepseek_v3":
            fuse_norm(attention, "q_layernorm", attention.linear_q_up_proj)
            fuse_norm(attention, "kv_layernorm", attention.linear_kv_up_proj)
        else:
            fuse_norm(layer, "input_layernorm", attention.linear_qkv)
        if hasattr(layer.mlp, "experts"):
            group_experts(layer.mlp.experts)
        else:
            fuse_norm(layer, "pre_mlp_layernorm", layer.mlp.linear_fc1)
    source = source_of(trainer.chunks, model)
    names = {buffer.name for buffer in source.describe()}
    assert "decoder.layers.2.mlp.experts.linear_fc1.weight3" in names
    assert any(name.endswith("mlp.linear_fc1.layer_norm_weight") for name in names)
    assert_reads(source, trainer, wanted)


@pytest.mark.skipif(not hasattr(experts, "GroupedMLP"), reason="this Megatron no longer has the legacy GroupedMLP")
@on_ranks(1)
def test_the_legacy_grouped_mlp_has_each_expert_transposed():
    trainer = Trainer("mixtral")
    wanted = trainer.gather()
    experts.gg.assert_grouped_gemm_is_available = lambda: None
    for layer in trainer.bare[0].decoder.layers:
        grouped = experts.GroupedMLP(4, trainer.config, layer.pg_collection)
        for weight, linear in ((grouped.weight1, "linear_fc1"), (grouped.weight2, "linear_fc2")):
            each = [getattr(expert, linear).weight.T for expert in layer.mlp.experts.local_experts]
            weight.data = torch.stack(each).view(weight.shape)
        layer.mlp.experts = grouped
    assert_reads(source_of(trainer.chunks, "mixtral"), trainer, wanted)


@on_ranks(1)
def test_a_config_that_does_not_fit_is_refused():
    chunks = Trainer("mistral").chunks
    assert_refused(MegatronSource(chunks, None), "give it to the Sender as `config`")
    for changes, message in (
        ({"model_type": "gpt2"}, "no family describes the model_type 'gpt2' of the Sender's config"),
        ({"num_hidden_layers": 3}, "has num_layers 2, but the Sender's config describes a model with 3"),
        ({"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 2}, "has num_attention_heads 4"),
        ({"tie_word_embeddings": True}, "share_embeddings_and_output_weights false, but .* tie_word_embeddings true"),
        ({"intermediate_size": 24}, r"layers.0.mlp.linear_fc1.weight: it has the shape \[2, 40, 12\]"),
        ({"vocab_size": 129}, r"word_embeddings.weight: it has the shape \[128, 12\]"),
        (
            {"model_type": "qwen2"},
            "calls for model.layers.0.self_attn.q_proj.bias, but .* no self_attention.linear_qkv.bias",
        ),
    ):
        assert_refused(source_of(chunks, "mistral", **changes), message)
    for setting in ("layernorm_zero_centered_gamma", "rotary_interleaved"):
        setattr(chunks[0].config, setting, True)
        assert_refused(source_of(chunks, "mistral"), f"the Megatron model sets {setting}")
        setattr(chunks[0].config, setting, False)


@on_ranks(1)
def test_tensors_that_would_be_misread_or_dropped_are_refused():
    class Float8Tensor(torch.Tensor):
        pass

    class FullyShardedDataParallel(torch.nn.Module):
        pass

    (gpt,) = Trainer("mistral").bare
    wrapper = FullyShardedDataParallel()
    wrapper.module = gpt
    assert_refused(source_of(wrapper, "mistral"), "wrapped in FullyShardedDataParallel")

    gpt.value_head = torch.nn.Linear(12, 1)
    assert_refused(source_of(gpt, "mistral"), "value_head.weight: the mistral model .* has no such tensor")
    gpt.value_head.sharded_state_dict = lambda *_, **__: {}
    assert_refused(source_of(gpt, "mistral"), "value_head.weight is a parameter, but sharded_state_dict")
    del gpt.value_head

    connected = source_of(gpt, "mistral")
    hub_of(connected)
    gpt.output_layer.weight = torch.nn.Parameter(gpt.output_layer.weight.detach().as_subclass(Float8Tensor))
    for source in (connected, source_of(gpt, "mistral")):
        assert_refused(source, "output_layer.weight is a Float8Tensor")


@on_ranks(2)
def test_a_rank_must_give_all_of_its_virtual_stages():
    first, _ = Trainer("qwen2", "pp=2,vpp=2").chunks
    assert_refused(source_of(first, "qwen2"), "has 2 virtual stages on each rank, and the Sender was given 1")


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda gpt: gpt.add_module("value_head", torch.nn.Linear(12, 1)), r"value_head\.weight"),
        (lambda gpt: gpt.output_layer.weight.untyped_storage().resize_(0), r"output_layer\.weight has been freed"),
    ],
)
def test_one_stages_refusal_reaches_every_rank(address, corrupt, message):
    def train(rank):
        trainer = Trainer("mistral", "pp=2")
        if rank == 1:
            corrupt(trainer.bare[0])
        with pytest.raises(reshard.InputError, match=message):
            reshard.Sender(trainer.chunks, address, config=model_folder("mistral")).send(0)

    def receive(_):
        with pytest.raises(reshard.InputError, match=message):
            list(reshard.TensorReceiver(address).receive())

    run(Job(train, 2), Job(receive, distributed=False))
