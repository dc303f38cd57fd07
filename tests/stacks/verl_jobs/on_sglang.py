"""What the jobs need to know of SGLang."""

import cpu_sglang
from reshard.sglang import LOADER
from sglang_updater import probe

RECIPE = ("docs/verl.md", "external_lib", "custom_weight_loader")
OWN = cpu_sglang.ARGUMENTS | dict(max_total_tokens=2048, custom_weight_loader=f"[{LOADER},{probe.LOADER}]")
ARGUMENTS = "@rollout.name=sglang @rollout.dtype=float32 " + " ".join(
    f"++@rollout.engine_kwargs.sglang.{name}={value}" for name, value in OWN.items()
)
ENVIRONMENT = cpu_sglang.ENVIRONMENT | cpu_sglang.FORK | cpu_sglang.only_models("qwen3", "qwen3_moe")


def on_ranks(replica, function, *arguments):
    return probe.on_ranks(replica.server_address, replica.world_size, function, *arguments)


def differences(replica, folder):
    return probe.differences(replica.server_address, replica.world_size, folder)
