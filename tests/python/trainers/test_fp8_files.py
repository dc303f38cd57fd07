"""What the program writes in block FP8 equals each whole tensor quantised in PyTorch, byte for byte."""

import pytest
import torch
import transformers

from jobs import assert_same_bits
from quantised import (
    CONFIG,
    FAMILIES,
    checkpoint,
    convert,
    dequantise_model,
    quantise_model,
    read,
    refusal,
    run_program,
    write,
)

FP8 = ("--dtype", "fp8-block")
UP = "model.layers.1.mlp.up_proj.weight"


@pytest.mark.parametrize("family", FAMILIES)
def test_to_hf_and_through_each_engine(family, tmp_path):
    config, tensors = checkpoint(family)
    model, wanted = write(tmp_path / "model", config, tensors), quantise_model(tensors)
    written, got = read(convert(model, tmp_path / "hf", *FP8))
    assert_same_bits(got, wanted)
    assert CONFIG.items() <= written["quantization_config"].items()
    assert written["dtype"] == "bfloat16"
    for engine in "vllm", "sglang":
        for name, source, words in ("made", model, FP8), ("kept", tmp_path / "hf", ()):
            shards = convert(source, tmp_path / f"{engine}-{name}", *words, to=f"{engine}:tp=2")
            again, got = read(convert(shards, tmp_path / f"{engine}-{name}-hf"))
            assert_same_bits(got, wanted)
            assert again["quantization_config"] == written["quantization_config"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("power_of_two", [False, True])
def test_ragged_blocks_zeros_and_other_types(dtype, power_of_two, tmp_path):
    config, tensors = checkpoint("qwen3", dtype=dtype, hidden_size=150, intermediate_size=300, head_dim=50)
    tensors[UP][128:256, :128] = 0
    words = ["--power-of-two-scales"] * power_of_two
    written, got = read(convert(write(tmp_path / "model", config, tensors), tmp_path / "out", *FP8, *words))
    assert_same_bits(got, quantise_model(tensors, power_of_two))
    assert written["quantization_config"].get("scale_fmt") == ("ue8m0" if power_of_two else None)


@pytest.mark.parametrize(
    "trainer", ["fsdp2:shard=3", "fsdp1:shard=7", "fsdp2:shard=5,tp=2", "megatron:tp=4,pp=2,ep=2,etp=2"]
)
def test_blocks_that_straddle_a_trainers_shards(trainer, tmp_path):
    config, tensors = checkpoint("deepseek_v3", dtype=torch.float32)
    model = write(tmp_path / "model", config, tensors)
    done = run_program("sync", model, "--from", trainer, "--to", "vllm:tp=2", *FP8, "-o", tmp_path / "shards")
    assert done.returncode == 0, done.stderr
    assert_same_bits(read(convert(tmp_path / "shards", tmp_path / "hf"))[1], quantise_model(tensors))


@pytest.mark.parametrize(("word", "dtype"), [("bf16", torch.bfloat16), ("fp32", torch.float32)])
def test_dequantising(word, dtype, tmp_path):
    config, tensors = checkpoint("qwen3")
    # Some published checkpoints have their scales in bf16.
    stored = {name: t.bfloat16() if name.endswith("_inv") else t for name, t in quantise_model(tensors).items()}
    model = write(tmp_path / "model", config | {"quantization_config": CONFIG}, stored)
    shards = convert(model, tmp_path / "shards", "--dtype", word, to="vllm:tp=2")
    for out in convert(model, tmp_path / "direct", "--dtype", word), convert(shards, tmp_path / "back"):
        written, got = read(out)
        assert_same_bits(got, dequantise_model(stored, dtype))
        assert "quantization_config" not in written


def test_transformers_reads_the_same_values(tmp_path):
    config, tensors = checkpoint("qwen3")
    out = convert(write(tmp_path / "model", config, tensors), tmp_path / "out", *FP8)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(out).state_dict()  # With no GPU, it dequantises.
    wanted = dequantise_model(quantise_model(tensors), torch.bfloat16)
    assert_same_bits({name: loaded[name].bfloat16() for name in wanted}, wanted)


@pytest.mark.parametrize(("value", "word"), [(torch.nan, "a NaN"), (-torch.inf, "an infinity")])
def test_a_value_that_is_not_finite_leaves_no_output(value, word, tmp_path):
    config, tensors = checkpoint("qwen3")
    tensors[UP][200, 3] = value
    message = refusal(write(tmp_path / "model", config, tensors), tmp_path / "out", *FP8)
    assert f"{UP} cannot be quantised: it has {word} within [128:256, 0:128]" in message


def test_refusals(tmp_path):
    out = tmp_path / "out"
    config, tensors = checkpoint("qwen3", intermediate_size=192)
    model = write(tmp_path / "model", config, tensors)
    assert "tp=2 would split a block of FP8: it cuts model.layers.0.mlp.gate_proj" in refusal(
        model, out, *FP8, to="vllm:tp=2"
    )
    assert "gate_proj.weight would share a block of FP8 with" in refusal(model, out, *FP8, to="sglang")
    assert "needs --dtype fp8-block" in refusal(model, out, "--power-of-two-scales")
    quantised = convert(model, tmp_path / "fp8", *FP8)
    assert "would split a block" in refusal(quantised, out, to="vllm:tp=2")
    assert "not quantised yet" in refusal(quantised, out, *FP8, "--power-of-two-scales")
    assert "no known family" in refusal(write(tmp_path / "odd", {"model_type": "odd"}, tensors), out, *FP8)
