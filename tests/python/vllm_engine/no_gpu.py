"""Puts the stand-ins of tests/stacks/no_gpu in place, installed or not. Import it before the rest of vLLM."""

import importlib
import os
import sys
from pathlib import Path

# Everything stays on this host: no hub, no usage reports, no search for an outward address.
os.environ.update(HF_HUB_OFFLINE="1", VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
os.environ.setdefault("VLLM_LOGGING_LEVEL", "CRITICAL")
sys.path.append(str(Path(__file__).parents[2] / "stacks" / "no_gpu"))

from vllm import platforms
from vllm.utils.import_utils import resolve_obj_by_qualname

import cpu_vllm

platforms.current_platform = resolve_obj_by_qualname(cpu_vllm.platform())()
cpu_vllm.kernels()
importlib.import_module("cpu_vllm.loading_only")
