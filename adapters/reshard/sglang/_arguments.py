"""What the arguments that an engine was started with mean for an update."""

import json
from collections.abc import Mapping
from typing import Any

import torch

LOADER = "reshard.sglang.load_weights"

# With any of these, shards would go to the wrong place, or leave something stale.
_UNSUPPORTED = {
    "speculative_algorithm": "has a draft model, which only its own loader updates",
    "enable_eplb": "moves experts between ranks as it runs",
    "elastic_ep_backend": "moves experts between ranks as it runs",
    "cpu_offload_gb": "offloads parameters as it runs",
    "offload_group_size": "offloads parameters as it runs",
}
# All that we read.
ARGUMENTS = (
    *_UNSUPPORTED,
    *("custom_weight_loader", "device", "dtype", "model_path", "load_format"),
    *("quantization", "json_model_override_args", "attention_backend", "moe_runner_backend"),
    *("tp_size", "pp_size", "dp_size", "nnodes", "use_ray"),
    *("enable_dp_attention", "enable_dp_attention_local_control_broadcast"),
)


def why_no_shards(arguments: Mapping[str, Any]) -> str | None:
    """Any that `arguments` leave out have their defaults."""
    if LOADER not in (arguments.get("custom_weight_loader") or ()):
        return f"was not started with --custom-weight-loader {LOADER}"
    if (device := arguments.get("device") or "cuda") not in ("cpu", "cuda"):
        return f"runs on {device}, and shards can be written only to host memory and CUDA's"
    for name, why in _UNSUPPORTED.items():
        if (value := arguments.get(name)) and value != -1:
            return why
    return None


def unreported(info: Mapping[str, Any]) -> str | None:
    """`info` is an engine's report of all its arguments. One that is not there may have another name by now."""
    name = next((name for name in _UNSUPPORTED if name not in info), None)
    return name and f"does not report its argument {name}, which may rule out shards"


def dtype_of(argument: str | None, config: Mapping[str, Any] | None) -> torch.dtype | None:
    """That of its weights. None if it follows from a `config` that cannot be read here."""
    name = argument or "auto"
    if name == "auto" and config is not None:
        name = config.get("dtype") or config.get("torch_dtype") or "float32"
        if name == "float32":  # SGLang never chooses that by itself.
            name = "bfloat16" if str(config.get("model_type")).startswith("gemma") else "float16"
    dtype = getattr(torch, str(name).removeprefix("torch."), None)
    return dtype if isinstance(dtype, torch.dtype) else None


def quantization_of(info: Mapping[str, Any]) -> str | None:
    """That which its arguments ask for, unless its loader also quantizes each update."""
    if info.get("load_format") == "flash_rl":
        return None
    override = json.loads(info.get("json_model_override_args") or "{}").get("quantization_config") or {}
    method: str | None = info.get("quantization") or override.get("quant_method")
    return method
