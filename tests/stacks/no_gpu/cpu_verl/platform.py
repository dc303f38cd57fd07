import torch
import wrapt
from verl.plugin.platform.platform_cuda import PlatformCUDA
from verl.plugin.platform.platform_manager import set_platform


class DeviceModule:
    """In the place of `torch.cuda`: it has no memory, and nothing to wait for."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return lambda *args, **kwargs: 0

    def mem_get_info(self, device=None):
        return 0, 0

    def get_device_name(self, device=None):
        return "CPU"


class Platform(PlatformCUDA):
    device_name = "cpu"
    device_module = DeviceModule()

    def current_device(self):
        return torch.device("cpu")

    def communication_backend_name(self):
        return "gloo"

    def is_ipc_supported(self):
        return False

    def set_device(self, device_index):
        pass

    def set_allocator_settings(self, settings):
        pass


set_platform(Platform())


@wrapt.when_imported("verl.utils.distributed")
def name_each_backend_once(module):
    module.get_device_name = lambda: "cuda"  # PyTorch refuses "cpu:gloo,cpu:gloo".


@wrapt.when_imported("sglang.srt.utils.patch_torch")
def share_host_memory(module):
    """In the place of CUDA IPC, by which verl's own path hands tensors to SGLang."""
    module._modify_tuple = lambda values, *_: values
    torch.multiprocessing.set_sharing_strategy("file_system")


@wrapt.when_imported("verl.utils.fsdp_utils")
def let_fsdp1_stay_on_the_host(module):
    module.load_fsdp_model_to_gpu = lambda model: None
    torch.distributed.fsdp._init_utils._check_module_states_for_sync_module_states = lambda states: None


@wrapt.when_imported("verl.workers.rollout.vllm_rollout.vllm_pd_replica")
def do_without_nixl(module):
    build = module.vLLMPDReplica._build_kv_transfer_config
    module.vLLMPDReplica._build_kv_transfer_config = staticmethod(
        lambda **given: build(**given) | dict(kv_connector_module_path="cpu_vllm.kv_connector")
    )
