"""Records FSDP1 and FSDP2 shards. Needs transformers 4, whose models have parameters for each expert."""

from functools import partial
from typing import Any

import torch
import transformers
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from common import (
    MODELS,
    Case,
    Summary,
    read_config,
    read_weights,
    selected,
    summarize,
    version4_fields,
    write_recording,
)
from world import run_ranks

CASES = [
    Case("llama", "fsdp1-s7", "fsdp1:shard=7"),
    Case("qwen2", "fsdp1-s3", "fsdp1:shard=3"),
    Case("qwen3", "fsdp1-s3-r2", "fsdp1:shard=3,replicate=2"),
    Case("qwen3_moe", "fsdp1-s7", "fsdp1:shard=7"),
    Case("mixtral", "fsdp1-s3", "fsdp1:shard=3"),
    Case("deepseek_v3", "fsdp1-s7", "fsdp1:shard=7"),
    Case("deepseek_v3_lite", "fsdp1-s3", "fsdp1:shard=3"),
    Case("llama", "fsdp2-s3-tp2", "fsdp2:shard=3,tp=2"),
    Case("qwen2", "fsdp2-s2-tp2", "fsdp2:shard=2,tp=2"),
    Case("qwen3", "fsdp2-s3-r2", "fsdp2:shard=3,replicate=2"),
    Case("qwen3_moe", "fsdp2-s4", "fsdp2:shard=4"),
    Case("mixtral", "fsdp2-s3", "fsdp2:shard=3"),
    Case("mixtral", "fsdp2-s2-r2-tp2", "fsdp2:shard=2,replicate=2,tp=2"),
    Case("deepseek_v3", "fsdp2-s2-tp2", "fsdp2:shard=2,tp=2"),
    Case("deepseek_v3_lite", "fsdp2-s3-tp2", "fsdp2:shard=3,tp=2"),
]

# The tensor-parallel plan, by the last part of a module's name. Row-wise cuts an embedding by its vocabulary.
COLUMN_WISE = {"q_proj", "k_proj", "v_proj", "q_b_proj", "kv_b_proj", "gate_proj", "up_proj", "w1", "w3", "lm_head"}
ROW_WISE = {"o_proj", "down_proj", "w2", "embed_tokens"}


def load_model(name: str) -> Any:
    """The model with exactly the types and values of its file."""
    config = transformers.AutoConfig.from_pretrained(MODELS / name)
    config.update(version4_fields(read_config(name)))
    model = transformers.AutoModelForCausalLM.from_config(config)  # type: ignore[no-untyped-call, unused-ignore]
    weights = read_weights(name)
    if config.tie_word_embeddings:
        weights["lm_head.weight"] = weights["model.embed_tokens.weight"]
    model.load_state_dict(weights, assign=True)
    model.tie_weights()
    return model


def persistent_buffers(model: Any) -> dict[str, torch.Tensor]:
    saved = model.state_dict().keys()
    return {name: buffer for name, buffer in model.named_buffers() if name in saved}


def shard_fsdp1(case: Case, model: Any) -> Summary:
    buffers = persistent_buffers(model)
    hybrid = case.size("replicate") > 1
    mesh = init_device_mesh("cpu", (case.size("replicate"), case.size("shard")), mesh_dim_names=("replicate", "shard"))
    wrapped = FullyShardedDataParallel(
        model,
        auto_wrap_policy=ModuleWrapPolicy({type(model.model.layers[0])}),
        sharding_strategy=ShardingStrategy.HYBRID_SHARD if hybrid else ShardingStrategy.FULL_SHARD,
        device_mesh=mesh if hybrid else None,
        device_id=torch.device("cpu"),
        use_orig_params=False,
    )
    flat = {name.replace("_fsdp_wrapped_module.", ""): shard.data for name, shard in wrapped.named_parameters()}
    return summarize(flat | buffers)


def apply_tensor_parallel(model: Any, mesh: DeviceMesh) -> None:
    for name, module in list(model.named_modules()):
        leaf = name.rpartition(".")[2]
        if leaf in COLUMN_WISE | ROW_WISE:
            parallelize_module(module, mesh, ColwiseParallel() if leaf in COLUMN_WISE else RowwiseParallel())
    model.tie_weights()


def shard_fsdp2(case: Case, model: Any) -> Summary:
    axes = ("replicate", "shard", "tp")
    mesh = init_device_mesh("cpu", tuple(map(case.size, axes)), mesh_dim_names=axes)
    if case.size("tp") > 1:
        apply_tensor_parallel(model, mesh["tp"])
    data_mesh = mesh["replicate", "shard"] if case.size("replicate") > 1 else mesh["shard"]
    for unit in (*model.model.layers, model):
        fully_shard(unit, mesh=data_mesh)
    shards: dict[str, DTensor] = dict(model.named_parameters())
    return summarize({name: shard.to_local() for name, shard in shards.items()} | persistent_buffers(model))


def main() -> None:
    made_by = f"torch {torch.__version__}, transformers {transformers.__version__}"
    for case in selected(CASES):
        shard = shard_fsdp1 if case.spec.startswith("fsdp1") else shard_fsdp2
        size = case.size("replicate") * case.size("shard") * case.size("tp")
        write_recording(case, made_by, run_ranks(size, partial(shard, case, load_model(case.model))))


if __name__ == "__main__":
    main()
