"""Enough for a model with linear attention to start and load its weights, but not to generate."""

import torch

from sgl_kernel import __getattr__  # noqa: F401

for name in "fused_gdn_gating_cpu", "fused_sigmoid_gating_delta_rule_update_cpu":
    torch.library.define(f"sgl_kernel::{name}", "() -> ()")
