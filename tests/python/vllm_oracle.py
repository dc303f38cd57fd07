"""What a vLLM worker should hold: a second model, which vLLM builds, loads and post-processes as when it starts."""

import copy

import torch
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers import rotary_embedding
from vllm.model_executor.model_loader import get_model


def fresh_load(worker, folder, load_format="auto", pattern=None):
    config = copy.copy(worker.vllm_config)
    for part in ("model_config", "load_config", "compilation_config"):
        setattr(config, part, copy.copy(getattr(config, part)))
    config.model_config.model, config.load_config.load_format = str(folder), load_format
    config.load_config.model_loader_extra_config = {"pattern": pattern} if pattern else {}
    config.compilation_config.static_forward_context, config.compilation_config.static_all_moe_layers = {}, []
    rotary_embedding._ROPE_DICT.clear()  # Or the two models would share their tables.
    with set_current_vllm_config(config):
        return get_model(vllm_config=config)


def tensors_of(model):
    """Parameters, buffers, and the plain attributes in which derived tensors are kept."""
    return {
        f"{prefix}.{name}": value.data
        for prefix, module in model.named_modules()
        for name, value in (module._parameters | module._buffers | vars(module)).items()
        if isinstance(value, torch.Tensor) and name != "kv_cache"
    }
