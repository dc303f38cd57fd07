"""Saves what only older releases write: `common.pt`, and the legacy GroupedMLP. Needs megatron-core 0.15.3.

That package has no training loop, so the files of the `torch` format are put together here, from its state dicts.
"""

import contextlib
import queue
import shutil
from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer import TransformerConfig

import megatron_import
from common import MODELS, fresh_folder, read_config
from world import run_ranks

mock.patch("torch.cuda.current_device", lambda: "cpu").start()
mock.patch("torch.cuda.synchronize").start()
mock.patch("torch.cuda.Stream").start()
mock.patch("megatron.core.transformer.moe.grouped_gemm_util.assert_grouped_gemm_is_available").start()
mock.patch("megatron.core.dist_checkpointing.strategies.filesystem_async._get_write_results_queue", queue.Queue).start()

HF = read_config("mixtral")


def build(tp: int, ep: int, grouped: bool) -> tuple[Any, Namespace]:
    parallel_state.initialize_model_parallel(tensor_model_parallel_size=tp, expert_model_parallel_size=ep)
    args = Namespace(
        num_layers=HF["num_hidden_layers"],
        hidden_size=HF["hidden_size"],
        ffn_hidden_size=HF["intermediate_size"],
        num_attention_heads=HF["num_attention_heads"],
        num_query_groups=HF["num_key_value_heads"],
        num_moe_experts=HF["num_local_experts"],
        tensor_model_parallel_size=tp,
        moe_grouped_gemm=grouped,
        normalization="RMSNorm",
        gated_linear_unit=True,
        add_bias_linear=False,
        bf16=True,
        params_dtype=torch.bfloat16,
        use_cpu_initialization=True,
    )
    config = TransformerConfig(**vars(args), activation_func=torch.nn.functional.silu)
    # Set late, since the config would ask for sequence parallelism, which the local norms lack.
    args.expert_model_parallel_size = config.expert_model_parallel_size = ep
    spec = get_gpt_layer_local_spec(args.num_moe_experts, grouped, normalization="RMSNorm")
    model = GPTModel(config, spec, vocab_size=72, max_sequence_length=64, position_embedding_type="none")
    return model.bfloat16(), args


def save_distributed(out: Path) -> None:
    model, args = build(1, 1, grouped=False)
    megatron_import.fill(model, "mixtral")
    with contextlib.chdir(out):
        dist_checkpointing.save({"model": model.sharded_state_dict(), "args": args}, ".")


def save_grouped(seed: Path, out: Path) -> None:
    model, args = build(2, 2, grouped=True)
    model.load_state_dict(dist_checkpointing.load({"model": model.sharded_state_dict()}, str(seed))["model"], False)
    folder = out / f"mp_rank_{dist.get_rank() % 2:02}_{parallel_state.get_expert_model_parallel_rank():03}"
    folder.mkdir()
    torch.save({"args": args, "checkpoint_version": 3.0, "model": model.state_dict()}, folder / "model_optim_rng.pt")


def main() -> None:
    seed, grouped = fresh_folder("mixtral--megatron015-dist"), fresh_folder("mixtral--megatron015-grouped-tp2-ep2")
    run_ranks(1, partial(save_distributed, seed))
    run_ranks(4, partial(save_grouped, seed, grouped))
    for folder in (seed, grouped):
        shutil.copy(MODELS / "mixtral" / "config.json", folder)


if __name__ == "__main__":
    main()
