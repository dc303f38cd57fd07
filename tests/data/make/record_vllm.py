"""Records what vLLM 0.10.2 holds after loading, under the names of its `sharded_state` format."""

from functools import partial
from typing import Any

import vllm_platform  # noqa: F401

# isort: split
import torch
import torch.distributed as dist
import vllm
from vllm.config import CacheConfig, ModelConfig, ParallelConfig, VllmConfig, set_current_vllm_config
from vllm.distributed import destroy_model_parallel, init_distributed_environment, initialize_model_parallel
from vllm.model_executor.model_loader import ShardedStateLoader, get_model_loader
from vllm.model_executor.model_loader.utils import initialize_model, set_default_torch_dtype
from vllm.model_executor.models import ModelRegistry

from common import MODELS, Case, Summary, read_config, selected, summarize, version4_fields, write_recording
from world import run_ranks

CASES = [
    Case("llama", "vllm-tp2", "vllm:tp=2,release=0.10"),
    Case("llama", "vllm-tp8", "vllm:tp=8,release=0.10"),
    Case("qwen2", "vllm-tp4", "vllm:tp=4,release=0.10"),
    Case("qwen3", "vllm-tp2", "vllm:tp=2,release=0.10"),
    Case("qwen3_moe", "vllm-tp2", "vllm:tp=2,release=0.10"),
    Case("qwen3_moe", "vllm-tp4-ep4", "vllm:tp=4,ep=4,release=0.10"),
    Case("mixtral", "vllm-tp4", "vllm:tp=4,release=0.10"),
    Case("mixtral", "vllm-tp2-ep2", "vllm:tp=2,ep=2,release=0.10"),
    Case("deepseek_v3", "vllm-tp2", "vllm:tp=2,release=0.10"),
    Case("deepseek_v3", "vllm-tp4-ep4", "vllm:tp=4,ep=4,release=0.10"),
    Case("deepseek_v3_lite", "vllm-tp4", "vllm:tp=4,release=0.10"),
    Case("deepseek_v3_lite", "vllm-tp2-ep2", "vllm:tp=2,ep=2,release=0.10"),
]

# vLLM reads these from DeepSeek's own config. In transformers they are fixed, so it does not write them.
DEEPSEEK_ROUTING = {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "moe_layer_freq": 1}


def configure(case: Case) -> Any:
    config = read_config(case.model)
    overrides = version4_fields(config) | (DEEPSEEK_ROUTING if config["model_type"] == "deepseek_v3" else {})
    # A class that is registered by name gets imported in a subprocess, without our platform.
    (architecture,) = config["architectures"]
    ModelRegistry.register_model(architecture, ModelRegistry.models[architecture].load_model_cls())
    return VllmConfig(
        model_config=ModelConfig(
            str(MODELS / case.model), hf_overrides=overrides, skip_tokenizer_init=True, enforce_eager=True
        ),
        parallel_config=ParallelConfig(
            tensor_parallel_size=case.size("tp"),
            enable_expert_parallel=case.size("ep") > 1,
            distributed_executor_backend="mp",
        ),
        cache_config=CacheConfig(swap_space=0),
    )


def load_rank(config: Any) -> Summary:
    """Loads as a worker does, up to the post-processing that repacks weights for a device's kernels."""
    rank, size = dist.get_rank(), dist.get_world_size()
    with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype):
        init_distributed_environment(size, rank, local_rank=rank, backend="gloo")
        initialize_model_parallel(tensor_model_parallel_size=size)
        model = initialize_model(config)
        for parameter in model.parameters():
            parameter.data.fill_(torch.nan)
        get_model_loader(config.load_config).load_weights(model, config.model_config)
    destroy_model_parallel()
    return summarize(ShardedStateLoader._filter_subtensors(model.state_dict()))


def main() -> None:
    for case in selected(CASES):
        ranks = run_ranks(case.size("tp"), partial(load_rank, configure(case)))
        write_recording(case, f"vllm {vllm.__version__}", ranks)


if __name__ == "__main__":
    main()
