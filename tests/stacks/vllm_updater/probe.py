"""What the tests ask of vLLM's workers."""

import copy

import torch
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers import rotary_embedding
from vllm.model_executor.model_loader import get_model

from reshard.vllm import WorkerExtension


class Probe(WorkerExtension):
    def _reshard_step(self, step, argument=""):
        """Only on a GPU does a release that can lend its KV cache do so. The Updater is to pause as it would there."""
        return super()._reshard_step(step, argument) | {"lends_memory": hasattr(self, "set_kv_cache_reclaimable")}

    def differences_from(self, folder):
        """The names of the tensors that are not as vLLM makes them when it starts from `folder`."""
        live, fresh = _tensors_of(self.model_runner.get_model()), _tensors_of(_load(self.vllm_config, folder))
        return sorted(name for name in live | fresh if not _is_same(live.get(name), fresh.get(name)))


def _load(config, folder):
    config = copy.copy(config)
    for part in ("model_config", "load_config", "compilation_config"):
        setattr(config, part, copy.copy(getattr(config, part)))
    config.model_config.model, config.load_config.load_format = folder, "auto"
    config.compilation_config.static_forward_context, config.compilation_config.static_all_moe_layers = {}, []
    rotary_embedding._ROPE_DICT.clear()  # Or the two models would share their tables.
    with set_current_vllm_config(config):
        return get_model(vllm_config=config)


def _tensors_of(model):
    """Parameters, buffers, and the plain attributes in which derived tensors are kept."""
    return {
        f"{prefix}.{name}": value.data
        for prefix, module in model.named_modules()
        for name, value in (module._parameters | module._buffers | vars(module)).items()
        if isinstance(value, torch.Tensor) and name != "kv_cache"
    }


def _is_same(one, other):
    if one is None or other is None or (one.dtype, one.shape) != (other.dtype, other.shape):
        return False
    return torch.equal(*(tensor.contiguous().view(-1).view(torch.uint8) for tensor in (one, other)))
