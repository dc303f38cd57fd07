"""A Megatron model as Megatron-Bridge builds, fills, exports and saves it. Nothing here knows a tensor's name."""

import shutil
from pathlib import Path
from typing import NamedTuple

import cpu_megatron.install  # noqa: F401

# isort: split
import torch
import torch.distributed as dist
from megatron.bridge import AutoBridge
from megatron.core import parallel_state

import jobs

ON_THE_CPU = dict(
    use_cpu_initialization=True,
    perform_initialization=False,
    apply_rope_fusion=False,
    gradient_accumulation_fusion=False,
    moe_permute_fusion=False,
    moe_token_dispatcher_type="alltoall",
    pipeline_dtype=torch.bfloat16,
)


class Parallel(NamedTuple):
    tp: int = 1
    pp: int = 1
    ep: int = 1
    etp: int = 1
    vpp: int = 1

    def __str__(self):
        return "-".join(f"{name}{size}" for name, size in self._asdict().items() if size > 1) or "whole"

    @property
    def ranks(self):
        return max(self.tp, self.ep * self.etp) * self.pp


class Trainer:
    """Every rank makes one. `chunks` is Megatron's model, with the weights of the hub's model in `folder`."""

    def __init__(self, folder, parallel, provider=False, **settings):
        """`provider` takes Bridge's older way to build a model, as verl does, even if it has a newer one."""
        sizes = dict(
            tensor_model_parallel_size=parallel.tp,
            pipeline_model_parallel_size=parallel.pp,
            expert_model_parallel_size=parallel.ep,
            expert_tensor_parallel_size=parallel.etp,
            virtual_pipeline_model_parallel_size=parallel.vpp if parallel.vpp > 1 else None,
        )
        parallel_state.destroy_model_parallel()
        parallel_state.initialize_model_parallel(**sizes)
        self.folder = Path(folder)
        self.bridge = AutoBridge.from_hf_pretrained(folder, trust_remote_code=any(self.folder.glob("*.py")))
        provider = provider or not getattr(self.bridge._model_bridge, "USE_MODEL_CONFIG_FOR_CONVERSION", False)
        config = self.bridge.to_megatron_provider(load_weights=False) if provider else self.bridge.get_model_config()
        for name, value in (sizes | ON_THE_CPU | dict(sequence_parallel=parallel.tp > 1) | settings).items():
            setattr(config, name, value)
        if provider:
            config.finalize()
            self.chunks = config.provide_distributed_model(wrap_with_ddp=False, use_cpu_initialization=True)
        else:
            self.chunks = self.bridge.get_model(config, load_weights=False, wrap_with_ddp=False)
        self.load(folder)

    def load(self, folder):
        self.bridge.load_hf_weights(self.chunks, folder)

    def export(self):
        """The hub's tensors, whole, on every rank."""
        tensors = self.bridge.export_hf_weights(self.chunks, cpu=True, show_progress=False)
        return {name: tensor.detach().contiguous().clone() for name, tensor in tensors}

    def save(self, folder):
        """Writes Megatron's distributed checkpoint, with the hub's config beside it."""
        self.bridge.save_megatron_model(self.chunks, folder)
        if dist.get_rank() == 0:
            shutil.copy(self.folder / "config.json", folder)
        dist.barrier()


def run(function, folder, parallel, **settings):
    """Calls `function(trainer)` on forked ranks. Returns what each returned."""
    return jobs.run(
        jobs.Job(lambda rank: function(Trainer(folder, parallel, **settings)), parallel.ranks), seconds=600
    )[0]
