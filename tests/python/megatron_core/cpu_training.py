"""Trains Megatron-Core's GPTModel on CPU with Megatron's own DDP, optimizer and schedules, and gathers its weights."""

import functools
import re
import sys
import zlib
from pathlib import Path
from unittest import mock

sys.path.append(str(Path(__file__).resolve().parents[2] / "data/make"))

import megatron_gpt  # Comes first, to adapt Megatron to the CPU.

# isort: split
import torch
import torch.distributed as dist
from common import Case, model_folder, read_config, read_weights
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel import gather_from_tensor_model_parallel_region
from megatron.core.transformer.module import Float16Module
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron_import import hub_value, weights_of

__all__ = ["TOKENS", "Trainer", "model_folder", "ranks_of", "read_config", "read_weights"]

TOKENS = 8


def on_cpu(make):
    @functools.wraps(make)
    def made(*arguments, **options):
        if str(options.get("device")).startswith("cuda"):
            options["device"] = "cpu"
        return make(*arguments, **options)

    return made


def stand_in_for_the_gpu():
    """What training needs besides megatron_host. It changes torch, so it is for a rank's own process."""
    for name in ("tensor", "zeros", "ones", "empty", "full", "arange"):
        setattr(torch, name, on_cpu(getattr(torch, name)))
    # The optimizer goes by the names of CUDA's tensor types.
    type_of = torch.Tensor.type
    torch.Tensor.type = lambda tensor, *to: type_of(tensor, *to) if to else type_of(tensor).replace(".", ".cuda.")
    torch.Tensor.pin_memory = torch.Tensor.clone
    for name in ("Stream", "stream", "current_stream", "empty_cache"):
        setattr(torch.cuda, name, mock.MagicMock())
    torch.cuda.is_current_stream_capturing = lambda: False


def positions_and_mask():
    positions = torch.arange(TOKENS)
    return positions[None], (positions[None, :] > positions[:, None])[None, None]


def ranks_of(spec):
    case = Case("", "", f"megatron:{spec}")
    return case.size("tp") * case.size("pp") * case.size("dp")


class Trainer:
    """One rank. `spec` has the keys of the megatron layout spec, and `changes` go to the TransformerConfig."""

    def __init__(self, model, spec="tp=1", dtype=torch.bfloat16, distributed=False, overlap=False, **changes):
        stand_in_for_the_gpu()
        case = Case(str(model), "live", f"megatron:{spec}")
        self.vocabulary = read_config(case.model)["vocab_size"]
        rows = -(-self.vocabulary // 64) * 64
        changes = dict(hidden_dropout=0.0, attention_dropout=0.0, bf16=dtype == torch.bfloat16) | changes
        self.bare = megatron_gpt.build(case, dtype, rows, **changes)
        self.config = self.bare[0].config
        self.config.finalize_model_grads_func = finalize_model_grads
        for name, tensor, group in self.shards():
            seed = zlib.crc32(f"{name} {group and group.rank()}".encode())
            tensor.copy_(0.3 * torch.randn(tensor.shape, generator=torch.Generator().manual_seed(seed)))

        settings = DistributedDataParallelConfig(
            use_distributed_optimizer=distributed,
            overlap_grad_reduce=overlap,
            overlap_param_gather=overlap,
            grad_reduce_in_fp32=True,
            bucket_size=4000,
        )
        halved = [Float16Module(self.config, gpt) if self.config.bf16 else gpt for gpt in self.bare]
        self.chunks = [DistributedDataParallel(self.config, settings, gpt.train()) for gpt in halved]
        for layer in (module for gpt in self.bare for module in gpt.modules() if isinstance(module, MoELayer)):
            # Its only effect is to insist on sequence parallelism under TP, which the local norms lack.
            layer.training = False
        self.overlap = overlap
        if overlap:
            self.config.no_sync_func = self.chunks[0].no_sync if len(halved) == 1 else [c.no_sync for c in self.chunks]
        options = dict(lr=0.05, clip_grad=0.0, bf16=self.config.bf16, params_dtype=dtype, overlap_param_gather=overlap)
        self.optimizer = get_megatron_optimizer(
            OptimizerConfig(use_distributed_optimizer=distributed, **options), self.chunks
        )
        self.batches = torch.Generator().manual_seed(parallel_state.get_data_parallel_rank())

    def step(self, before_optimizer=lambda: None):
        def forward(_, chunk):
            tokens = torch.randint(self.vocabulary, (1, TOKENS), generator=self.batches)
            output = chunk(tokens, *positions_and_mask(), labels=tokens.roll(-1))
            return output, lambda losses: (losses.float().mean(), {})

        for chunk in self.chunks:
            chunk.zero_grad_buffer()
        self.optimizer.zero_grad()
        get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=[None] * len(self.chunks),
            model=self.chunks,
            num_microbatches=self.config.pipeline_model_parallel_size,
            seq_length=TOKENS,
            micro_batch_size=1,
            forward_only=False,
        )
        before_optimizer()
        succeeded, *_ = self.optimizer.step()
        assert succeeded

    @torch.no_grad()
    def logits(self, tokens):
        (chunk,) = self.chunks
        own = chunk(tokens, *positions_and_mask())
        return gather_from_tensor_model_parallel_region(own)[..., : self.vocabulary]

    def shards(self):
        """Each tensor under its name in an unsharded model, with the group that cuts it, if any.

        It goes by the modules' own numbers and the tensors' attributes, and not by sharded_state_dict().
        """
        for gpt in self.bare:
            parameters = dict(gpt.named_parameters())
            for local, tensor in weights_of(gpt).items():
                name, group = local, parallel_state.get_tensor_model_parallel_group()
                if found := re.match(r"decoder\.layers\.(\d+)", name):
                    name = name.replace(found[0], f"decoder.layers.{gpt.get_submodule(found[0]).layer_number - 1}")
                if found := re.match(r"(.*\.mlp)\.experts\.(local_experts\.(\d+))", local):
                    expert = gpt.get_submodule(found[1]).local_expert_indices[int(found[3])]
                    name = name.replace(found[2], f"local_experts.{expert}")
                    group = parallel_state.get_expert_tensor_parallel_group()
                if gpt.share_embeddings_and_output_weights:
                    name = name.replace("output_layer", "embedding.word_embeddings")
                cut = getattr(parameters.get(local), "tensor_model_parallel", False)
                tensor.partition_dim = parameters[local].partition_dim if cut else None
                yield name, tensor, group if cut else None

    def gather(self):
        """The whole model, on every rank, under Megatron's names."""
        if self.overlap:
            for chunk in self.chunks:
                chunk.start_param_sync(force_sync=True)
        held = [
            (name, group.rank() if group else 0, tensor.partition_dim or 0, tensor.clone())
            for name, tensor, group in self.shards()
        ]
        everyones = [None] * dist.get_world_size()
        dist.all_gather_object(everyones, held)
        parts, axes = {}, {}
        for name, index, axis, tensor in (shard for rank in everyones for shard in rank):
            axes[name] = axis
            assert torch.equal(parts.setdefault(name, {}).setdefault(index, tensor), tensor), f"replicas of {name}"
        whole = {}
        for name, numbered in parts.items():
            shards = [numbered[index] for index in range(len(numbered))]
            if "linear_fc1" in name:
                shards = [shard.chunk(2)[half] for half in (0, 1) for shard in shards]
            whole[name] = torch.cat(shards, axes[name])
            if name.startswith(("embedding", "output_layer")):
                whole[name] = whole[name][: self.vocabulary]
        return whole

    def as_megatron(self, hub, names):
        """The hub's tensors fused into Megatron's `names`, which must use up all but an MTP layer's copies."""
        mixtral = any("block_sparse_moe" in name for name in hub)
        fused = {name: hub_value(name, hub, self.config, mixtral) for name in names}
        originals = [tensor for name, tensor in hub.items() if not re.search(r"\d\.embed_tokens|head\.head", name)]
        assert sum(map(torch.numel, fused.values())) == sum(map(torch.numel, originals))
        return fused
