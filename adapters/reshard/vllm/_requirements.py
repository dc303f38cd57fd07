"""The one list of the ways to run vLLM that rule out any update."""

from typing import Any

import torch


def unsupported_reason(model: torch.nn.Module, config: Any) -> str | None:
    offload, load_format = config.offload_config, config.load_config.load_format
    methods = {type(getattr(module, "quant_method", None)).__name__ for module in model.modules()}
    features = {
        "LoRA, whose wrappers hide the base weights from the loader": config.lora_config is not None,
        "EPLB, which moves experts between updates": config.parallel_config.enable_eplb,
        "weight offloading, which moves parameters": offload.prefetch.offload_group_size or offload.uva.cpu_offload_gb,
        "torchao, whose parameters are no plain tensors": config.model_config.quantization == "torchao",
        "Humming kernels, which repack a layer only once": any(name.startswith("Humming") for name in methods),
        "weights from a cache, which other processes share": load_format == "ipc_cache",
        "weights copied from a peer (model_share), which it cannot load again": load_format == "model_share",
    }
    if found := next((name for name, is_there in features.items() if is_there), None):
        return f"reshard cannot update a vLLM that uses {found}"
    for module in model.modules():
        if validate := getattr(module, "validate_weight_reload", None):
            try:
                validate()
            except Exception as error:
                return f"vLLM cannot reload {type(module).__name__}: {error}"
    return None
