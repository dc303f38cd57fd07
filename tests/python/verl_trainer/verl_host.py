"""Lets verl's workers run with no GPU. Import it before the rest of verl.

Nothing here decides a tensor's name, shape or place.
"""

import os
import sys
from unittest import mock

os.environ.update(HF_HUB_OFFLINE="1", TORCHDYNAMO_DISABLE="1", VERL_PLATFORM="nvidia", VERL_ENGINE_DEVICE="cuda")

# verl imports these two for a fix to Megatron-Core 0.12, which it does not apply to 0.21, where they are gone.
for removed in ("async_utils", "filesystem_async"):
    sys.modules[f"megatron.core.dist_checkpointing.strategies.{removed}"] = mock.Mock()
# mbridge looks for Megatron's own FSDP in another module that is gone.
Absent = type("Absent", (), {})
sys.modules["megatron.core.distributed.custom_fsdp"] = mock.Mock(FullyShardedDataParallel=Absent)

import torch  # noqa: E402
from verl.plugin.platform import platform_manager  # noqa: E402
from verl.plugin.platform.platform_cuda import PlatformCUDA  # noqa: E402


class NoDevice:
    """In the place of `torch.cuda`: it has no memory, and nothing to wait for."""

    def __getattr__(self, name):
        return lambda *args, **kwargs: 0

    def mem_get_info(self):
        return 0, 0

    def get_device_name(self):
        return "CPU"


class HostPlatform(PlatformCUDA):
    device_name = "cpu"

    @property
    def device_module(self):
        return NoDevice()

    def current_device(self):
        return torch.device("cpu")

    def communication_backend_name(self):
        return "gloo"

    def is_ipc_supported(self):
        return False

    def set_allocator_settings(self, settings):
        pass


platform_manager.set_platform(HostPlatform())

from verl.utils import fsdp_utils  # noqa: E402

mock.patch("torch.distributed.fsdp._init_utils._check_module_states_for_sync_module_states").start()


def load_fsdp_model(model, load=fsdp_utils.load_fsdp_model_to_gpu):
    """FSDP1's loader writes the device's number after its name."""
    with mock.patch.object(fsdp_utils, "get_device_id", lambda: 0 if fsdp_utils.fsdp_version(model) == 1 else "cpu"):
        load(model)


mock.patch("verl.workers.engine.fsdp.transformer_impl.load_fsdp_model_to_gpu", load_fsdp_model).start()
mock.patch("verl.utils.distributed.get_device_name", lambda: "cuda").start()  # For the backend "cpu:gloo,cuda:gloo".
# The engines tell loading from offloading by the device's name, so the "GPU" needs one other than "cpu".
for module in ("base", "fsdp.transformer_impl", "megatron.transformer_impl"):
    mock.patch(f"verl.workers.engine.{module}.get_device_name", lambda: "cpu:0").start()
