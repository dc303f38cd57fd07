"""Has PyTorch save FSDP checkpoints, as files for each rank in verl's folders and as DCP. Needs transformers 5."""

import contextlib
import json
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.checkpoint.hf_storage import HuggingFaceStorageWriter
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType, fully_shard
from torch.distributed.tensor import DTensor, Partial, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

from common import Case, fresh_folder, model_folder, selected
from world import run_ranks


def write_gpt2() -> None:
    """An architecture that reshard has no table for. Its head is tied."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        "gpt2", vocab_size=37, n_positions=8, n_embd=6, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)  # type: ignore[no-untyped-call, unused-ignore]
    for parameter in model.parameters():
        parameter.data.normal_()
    model.save_pretrained(fresh_folder("gpt2--safetensors"))
    (model_folder("gpt2") / "generation_config.json").unlink()


def fsdp2(model: Any, case: Case, **options: Any) -> Any:
    axes = ("replicate", "shard", "tp")
    mesh = init_device_mesh("cpu", tuple(map(case.size, axes)), mesh_dim_names=axes)
    if case.size("tp") > 1:
        # The head is cut by rows and the embedding by columns, so a tied pair is cut in two ways.
        for name, module in list(model.named_modules()):
            if name.endswith(("q_proj", "lm_head", "embed_tokens")):
                parallelize_module(module, mesh["tp"], ColwiseParallel())
    data_mesh = mesh["replicate", "shard"] if case.size("replicate") > 1 else mesh["shard"]
    return fully_shard(model, mesh=data_mesh, **options)


def fsdp2_inner_axis(model: Any, case: Case) -> Any:
    """Cuts stacked experts within each expert: 2 x 20 rows of gate and up on 5 ranks."""
    return fsdp2(model, case, shard_placement_fn=lambda p: Shard(1) if p.ndim == 3 and p.shape[1] == 40 else None)


def fsdp1(model: Any, case: Case) -> Any:
    """With no mesh, the state dict holds ShardedTensor."""
    wrapped = FullyShardedDataParallel(model, device_id=torch.device("cpu"))
    FullyShardedDataParallel.set_state_dict_type(wrapped, StateDictType.SHARDED_STATE_DICT)
    return wrapped


def fsdp1_compiled(model: Any, case: Case) -> Any:
    mesh = init_device_mesh("cpu", (case.size("shard"),))
    wrapped = FullyShardedDataParallel(model, device_id=torch.device("cpu"), device_mesh=mesh, use_orig_params=True)
    FullyShardedDataParallel.set_state_dict_type(wrapped, StateDictType.SHARDED_STATE_DICT)
    return torch.compile(wrapped)


def save_ranks(state: Any, case: Case, out: Path) -> None:
    size = dist.get_world_size()
    torch.save(state, out / f"model_world_size_{size}_rank_{dist.get_rank()}.pt")
    if dist.get_rank() == 0:
        (out / "huggingface").mkdir()
        shutil.copy(model_folder(case.model) / "config.json", out / "huggingface")
        summary = {"FSDP_version": int(case.spec[4]), "world_size": size}
        (out / "fsdp_config.json").write_text(json.dumps(summary, indent=4))


def as_verl(model: Any, case: Case, out: Path) -> None:
    save_ranks(model.state_dict(), case, out)


def with_partial(model: Any, case: Case, out: Path) -> None:
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    unreduced = DTensor.from_local(torch.ones(3), mesh, [Partial()])
    save_ranks(model.state_dict() | {"unreduced": unreduced}, case, out)


def save_dcp(state: Any, case: Case, out: Path, **options: Any) -> None:
    # The metadata records the path that it is given.
    with contextlib.chdir(out.parent):
        dcp.save(state, checkpoint_id=out.name, **options)  # type: ignore[attr-defined, unused-ignore]
    if dist.get_rank() == 0:
        shutil.copy(model_folder(case.model) / "config.json", out)


def as_dcp(model: Any, case: Case, out: Path) -> None:
    save_dcp(model.state_dict(), case, out)


def as_uncoordinated_dcp(model: Any, case: Case, out: Path) -> None:
    """Each rank writes metadata of its own, and replicas are all stored."""
    save_dcp(model.state_dict(), case, out, use_collectives=False)


def as_safetensors_dcp(model: Any, case: Case, out: Path) -> None:
    writer = HuggingFaceStorageWriter(out.name, save_distributed=True)
    save_dcp(model.state_dict(), case, out, storage_writer=writer)


def as_nested_dcp(model: Any, case: Case, out: Path) -> None:
    """As in PyTorch's tutorial, with an optimizer and other state beside the model."""
    weights, moments = get_state_dict(model, torch.optim.SGD(model.parameters(), lr=0.0, momentum=0.9))
    state = {"app": {"model": weights, "optim": moments}, "step": torch.tensor(7), "notes": {"run": "test"}}
    save_dcp(state, case, out)


Wrap = Callable[[Any, Case], Any]
Save = Callable[[Any, Case, Path], None]

CASES: dict[Case, tuple[Wrap, Save]] = {
    Case("mixtral", "fsdp2-s3", "fsdp2:shard=3"): (fsdp2, as_verl),
    Case("mixtral", "fsdp2-s5-inner", "fsdp2:shard=5"): (fsdp2_inner_axis, as_verl),
    Case("mixtral", "fsdp1-s3", "fsdp1:shard=3"): (fsdp1, as_verl),
    Case("qwen2", "fsdp2-s2-tp2", "fsdp2:shard=2,tp=2"): (fsdp2, as_verl),
    Case("gpt2", "fsdp2-s2-r2", "fsdp2:shard=2,replicate=2"): (fsdp2, as_verl),
    Case("gpt2", "fsdp1-s2-compiled", "fsdp1:shard=2"): (fsdp1_compiled, as_verl),
    Case("gpt2", "fsdp2-s2-partial", "fsdp2:shard=2"): (fsdp2, with_partial),
    Case("mixtral", "dcp-s3", "fsdp2:shard=3"): (fsdp2, as_dcp),
    Case("mixtral", "dcp-safetensors-s3", "fsdp2:shard=3"): (fsdp2, as_safetensors_dcp),
    Case("gpt2", "dcp-s2-nested", "fsdp2:shard=2"): (fsdp2, as_nested_dcp),
    Case("gpt2", "dcp-s2-r2-uncoordinated", "fsdp2:shard=2,replicate=2"): (fsdp2, as_uncoordinated_dcp),
}


def write(case: Case, model: Any, out: Path) -> None:
    wrap, save = CASES[case]
    save(wrap(model, case), case, out)


def main() -> None:
    write_gpt2()
    for case in selected(list(CASES)):
        model = transformers.AutoModelForCausalLM.from_pretrained(model_folder(case.model), dtype=torch.bfloat16)
        size = case.size("replicate") * case.size("shard") * case.size("tp")
        run_ranks(size, partial(write, case, model, fresh_folder(str(case))))


if __name__ == "__main__":
    main()
