"""Has Megatron save checkpoints. It does the cutting: each case loads an unsharded model's checkpoint first."""

import contextlib
import dataclasses
import io
import json
import os
import re
import shlex
import shutil
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import megatron_gpt  # Comes first, to adapt Megatron to the CPU.

# isort: split
import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state
from megatron.training import argument_utils, arguments, checkpointing, global_vars
from safetensors.torch import save_file

from common import Case, fresh_folder, model_folder, read_config, read_weights, selected
from record_megatron import save_unsharded
from world import run_ranks

os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"
mock.patch("torch.cuda.get_rng_state", lambda: torch.zeros(16, dtype=torch.uint8)).start()
mock.patch("torch.cuda.get_device_properties", lambda *_: SimpleNamespace(major=9, minor=0)).start()


def write_mtp_model() -> None:
    """DeepSeek's form of a layer for multi-token prediction, which transformers does not build."""
    torch.manual_seed(0)
    config, hub = read_config("deepseek_v3_lite"), read_weights("deepseek_v3_lite")
    layers, width = config["num_hidden_layers"], config["hidden_size"]
    last = f"model.layers.{layers - 1}."
    shapes = {name.removeprefix(last): tuple(tensor.shape) for name, tensor in hub.items() if name.startswith(last)}
    shapes |= {f"{name}.weight": (width,) for name in ("enorm", "hnorm", "shared_head.norm")}
    shapes["eh_proj.weight"] = (width, 2 * width)
    added = {name: torch.randn(shape).to(hub.get(last + name, hub["lm_head.weight"])) for name, shape in shapes.items()}
    added["embed_tokens.weight"] = hub["model.embed_tokens.weight"].clone()
    added["shared_head.head.weight"] = hub["lm_head.weight"].clone()
    out = fresh_folder("mtp--safetensors")
    save_file(hub | {f"model.layers.{layers}.{name}": added[name] for name in added}, out / "model.safetensors")
    shutil.copy(model_folder("deepseek_v3_lite") / "config.json", out)


def command_line(case: Case, config: Any, form: str) -> list[str]:
    """What a run that trains the model of `config` would have been started with."""
    hf = read_config(case.model)
    values = {
        "num-layers": config.num_layers,
        "hidden-size": config.hidden_size,
        "ffn-hidden-size": config.ffn_hidden_size,
        "num-attention-heads": config.num_attention_heads,
        "kv-channels": config.kv_channels,
        "num-query-groups": None if config.multi_latent_attention else config.num_query_groups,
        "num-experts": config.num_moe_experts,
        "mtp-num-layers": config.mtp_num_layers,
        "vocab-size": hf["vocab_size"],
        "tensor-model-parallel-size": case.get("tp"),
        "pipeline-model-parallel-size": case.get("pp"),
        "num-virtual-stages-per-pipeline-rank": case.get("vpp"),
        "expert-model-parallel-size": case.get("ep"),
        "expert-tensor-parallel-size": case.get("etp"),
        "decoder-first-pipeline-num-layers": case.get("first"),
        "decoder-last-pipeline-num-layers": case.get("last"),
        "ckpt-format": form,
    }
    fixed = shlex.split("""
        --bf16 --swiglu --disable-bias-linear --normalization RMSNorm --position-embedding-type rope
        --max-position-embeddings 64 --seq-length 64 --micro-batch-size 1 --train-iters 1 --lr 0 --mock-data
        --tokenizer-type NullTokenizer --transformer-impl local --distributed-backend gloo --use-cpu-initialization
        --no-persist-layer-norm --no-gradient-accumulation-fusion --no-rope-fusion --no-masked-softmax-fusion
        --save . --save-interval 1 --no-save-tokenizer-assets""")
    fixed.append("--multi-latent-attention" if config.multi_latent_attention else "--group-query-attention")
    if not hf["tie_word_embeddings"]:
        fixed.append("--untie-embeddings-and-output-weights")
    return [*fixed, *(word for name, value in values.items() if value for word in (f"--{name}", str(value)))]


def save_run(form: str, chunks: list[Any], case: Case, out: Path, rng: bool = False) -> None:
    """Through Megatron's own argument parser and `save_checkpoint`."""
    os.environ.update(RANK=str(dist.get_rank()), WORLD_SIZE=str(dist.get_world_size()))
    with mock.patch.object(sys, "argv", ["pretrain_gpt.py", *command_line(case, chunks[0].config, form)]):
        args = arguments.validate_args(arguments.parse_args())
    args.no_save_rng = not rng
    args.padded_vocab_size = chunks[0].vocab_size
    global_vars.set_args(args)
    global_vars.set_run_config(argument_utils.pretrain_cfg_container_from_args(args))
    with contextlib.chdir(out):
        checkpointing.save_checkpoint(1, chunks, None, None, 0)
    shutil.copy(model_folder(case.model) / "config.json", out)


def transformer_engine_state(chunk: Any, case: Case) -> dict[str, Any]:
    """What the TransformerEngine spec would save of a model with latent attention, on the first stage.

    TransformerEngine needs a GPU, so the local spec's tensors are renamed here.
    """
    hub = read_weights(case.model)
    state = {}
    for key, tensor in chunk.state_dict().items():
        name = re.sub(r"(q|kv)_layernorm\.weight", r"linear_\1_up_proj.layer_norm_weight", key)
        name = re.sub(r"local_experts\.(\d+)\.(linear_fc\d\.weight)", r"\2\1", name)
        if key.replace("pre_mlp_layernorm", "mlp.linear_fc1") in chunk.state_dict():
            name = name.replace("pre_mlp_layernorm.weight", "mlp.linear_fc1.layer_norm_weight")
        state[name] = torch.zeros(5, dtype=torch.uint8) if key.endswith("_extra_state") else tensor
        # It does not cut the down projections.
        if found := re.search(r"(\d+)\.self_attention\.linear_kv_down_proj\.weight", key):
            state[name] = hub[f"model.layers.{found[1]}.self_attn.kv_a_proj_with_mqa.weight"].clone()
    return state


def save_with_transformer_engine_names(chunks: list[Any], case: Case, out: Path) -> None:
    chunks[0].state_dict_for_save_checkpoint = partial(transformer_engine_state, chunks[0], case)
    save_run("torch", chunks, case, out)


def save_as_verl(chunks: list[Any], case: Case, out: Path) -> None:
    """With no `args`, in the folders of verl 0.9, and with every layer and expert under a key of its own."""
    group = parallel_state.get_data_parallel_group(with_context_parallel=True)
    state = chunks[0].sharded_state_dict(metadata={"singleton_local_shards": True, "dp_cp_group": group})
    for folder in ("dist_ckpt", "huggingface"):
        (out / "model" / folder).mkdir(parents=True, exist_ok=True)
    dist.barrier()
    with contextlib.chdir(out):
        dist_checkpointing.save({"model": state}, "model/dist_ckpt")
    if dist.get_rank() == 0:
        shutil.copy(model_folder(case.model) / "config.json", out / "model" / "huggingface")
        settings = {field.name: getattr(chunks[0].config, field.name) for field in dataclasses.fields(chunks[0].config)}
        plain = {name: value for name, value in settings.items() if isinstance(value, int | float | str | None)}
        (out / "transformer_config.json").write_text(json.dumps(plain, indent=2))


CASES: dict[Case, Callable[[list[Any], Case, Path], None]] = {
    Case("qwen2", "megatron-pp2-vpp2", "megatron:pp=2,vpp=2"): partial(save_run, "torch"),
    Case("mixtral", "megatron-tp2-ep2-etp1", "megatron:tp=2,ep=2,etp=1"): partial(save_run, "torch", rng=True),
    Case("qwen3", "megatron-pp3-uneven", "megatron:pp=3,first=1,last=2"): partial(save_run, "torch"),
    Case("deepseek_v3_lite", "megatron-tp2-te", "megatron:tp=2"): save_with_transformer_engine_names,
    Case("qwen2", "megatron-dist-tp2", "megatron:tp=2"): partial(save_run, "torch_dist"),
    Case("mixtral", "megatron-dist-singleton-ep2", "megatron:dp=2,ep=2"): save_as_verl,
    Case("qwen3_moe", "megatron-tp4-ep2-etp3", "megatron:tp=4,dp=3,ep=2,etp=3"): partial(save_run, "torch", rng=True),
    Case("mtp", "megatron-tp2-pp2", "megatron:tp=2,pp=2,last=1"): partial(save_run, "torch"),
    Case("mtp", "megatron-dist-ep2-etp2", "megatron:dp=4,ep=2,etp=2"): partial(save_run, "torch_dist"),
}


def write(case: Case, seed: str, out: Path) -> None:
    chunks = {f"model{index}": chunk for index, chunk in enumerate(megatron_gpt.build(case, torch.bfloat16))}
    loaded = dist_checkpointing.load({key: chunk.sharded_state_dict() for key, chunk in chunks.items()}, seed)
    for key, chunk in chunks.items():
        chunk.load_state_dict(loaded[key])
    with contextlib.redirect_stdout(io.StringIO()):  # Megatron prints every argument.
        CASES[case](list(chunks.values()), case, out)


def main() -> None:
    write_mtp_model()
    for case in selected(list(CASES)):
        out = fresh_folder(str(case))
        with tempfile.TemporaryDirectory() as seed:
            run_ranks(1, partial(save_unsharded, case.model, seed))
            run_ranks(case.size("tp") * case.size("pp") * case.size("dp"), partial(write, case, seed, out))
        # One of these is enough for the tests.
        if case.name != "megatron-dist-tp2":
            for path in out.glob("*/run_config.yaml"):
                path.unlink()


if __name__ == "__main__":
    main()
