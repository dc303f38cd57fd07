"""vLLM records how it built each parameter, but for biases. Some kernels then change their type or size."""

import vllm_ranks  # noqa: F401

# isort: split
import inspect
from itertools import product

import pytest
import torch
import transformers
from vllm.model_executor.layers.linear import RowParallelLinear, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.utils.marlin_utils import marlin_pad_dim, marlin_permute_bias
from vllm.model_executor.utils import replace_parameter

from checkpoints import Files, versions
from jobs import Job, assert_same_bits, free_address, run
from vllm_ranks import configure, drop_weights, fresh_load, send, tensors_of, workers


def widened_for_amx(monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: True)
    return torch.float32, 32


def padded_for_marlin(monkeypatch):
    def process(method, layer):
        size = layer.output_size_per_partition
        assert layer.bias.shape == (size,)
        replace_parameter(layer, "bias", marlin_permute_bias(marlin_pad_dim(layer.bias, size, 128)))

    monkeypatch.setattr(UnquantizedLinearMethod, "process_weights_after_loading", process)
    return torch.bfloat16, 128


def built_in_fp32(monkeypatch):
    """As some models do with their routers', which are then loaded without rounding."""
    build = RowParallelLinear.__init__

    def build_wider(layer, *args, **kwargs):
        build(layer, *args, **kwargs)
        layer.bias = torch.nn.Parameter(layer.bias.float(), requires_grad=False)

    monkeypatch.setattr(RowParallelLinear, "__init__", build_wider)
    return torch.float32, 32


def with_packed_weights(model):
    """For AMX, a layer's weight moves into the function that multiplies by it."""
    functions = {name: getattr(module, "cpu_linear", None) for name, module in model.named_modules()}
    return tensors_of(model) | {
        f"{prefix}.{name}": value
        for prefix, function in functions.items()
        if inspect.isfunction(function)
        for name, value in inspect.getclosurevars(function).nonlocals.items()
        if isinstance(value, torch.Tensor)
    }


@pytest.mark.parametrize("change", [widened_for_amx, padded_for_marlin, built_in_fp32])
def test_biases_from_fp32_masters_are_as_in_a_fresh_load(change, monkeypatch, tmp_path):
    dtype, size = change(monkeypatch)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "head_dim": 32}
    config = transformers.LlamaConfig(vocab_size=67, num_hidden_layers=1, attention_bias=True, mlp_bias=True, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path / "masters")
    folders = versions(tmp_path / "masters", tmp_path)
    addresses = {level: free_address() for level in (3, 2)}

    def train(rank):
        for address in addresses.values():
            assert [report.fallbacks for report in send(Files(folders), address)] == [{}, {}]

    def engine(worker):
        model = worker.model_runner.get_model()
        bias = model.model.layers[0].self_attn.o_proj.bias
        assert (bias.dtype, len(bias)) == (dtype, size)
        for (level, address), version in product(addresses.items(), (1, 2)):
            drop_weights(model)
            worker.reshard_receive(address, level=level, timeout=60)
            assert_same_bits(with_packed_weights(model), with_packed_weights(fresh_load(worker, folders[version])))

    run(Job(train, distributed=False), workers(configure(folders[0], tp=2, dtype="bfloat16"), engine))
