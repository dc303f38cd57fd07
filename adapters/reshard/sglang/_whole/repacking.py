"""Refuses whole tensors that SGLang would not post-process exactly once, and so would serve in the wrong layout.

Without sessions it post-processes no update. With them it post-processes every layer, even one that was not loaded.
Neither matters unless it repacks a layer, which the trainer can tell only from its arguments and its checkpoint.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from reshard import InputError
from reshard.sglang._arguments import LOADER, quantization_of
from reshard.sglang._whole.checkpoint import is_quantized, read_settings

# These kernels read unquantized experts as they were loaded.
_PLAIN_MOE_BACKENDS = (None, "auto", "triton", "triton_kernel", "deep_gemm", "flashinfer_cutlass")


def refuse_repacking(
    engine: str, arguments: Mapping[str, Any], checkpoint: str | Path, *, has_sessions: bool, is_partial: bool
) -> None:
    """`arguments` are those that the engine reports. `is_partial` is for an update that leaves some tensors out."""
    if (is_partial or not has_sessions) and (reason := _repacking_reason(arguments, checkpoint)):
        fault = (
            "with whole tensors it would repack again those that the update leaves out: send them all"
            if has_sessions
            else "before 0.5.21 it does not repack whole tensors that it is sent: upgrade it"
        )
        raise InputError(
            f"{engine} may repack its weights for {reason}, and {fault}, or use sharded updates (level=3), which need "
            f"--custom-weight-loader {LOADER}"
        )


def _repacking_reason(arguments: Mapping[str, Any], checkpoint: str | Path) -> str | None:
    device, attention, moe = (arguments.get(name) for name in ("device", "attention_backend", "moe_runner_backend"))
    settings = read_settings(checkpoint)
    has_experts = settings is None or any(value for name, value in settings.items() if name.endswith("_experts"))
    reasons = {
        "quantization": quantization_of(arguments) or is_quantized(checkpoint),
        "AMX": attention == "intel_amx",  # It is the default on a CPU that has AMX.
        "AITER": has_experts and attention == "aiter",  # Likewise on ROCm.
        f"the device {device}": has_experts and device not in ("cuda", "cpu"),
        f"the MoE backend {moe}": has_experts and moe not in _PLAIN_MOE_BACKENDS,
    }
    return next((reason for reason, applies in reasons.items() if applies), None)
