"""FSDP2 keeps a gathered copy of a parameter beside its shard, and never writes that copy back."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.distributed._composable_state import _module_state_mapping
from torch.distributed.fsdp import FSDPModule

from reshard._errors import InputError
from reshard._trainers.torch.slot import local_part, same_values


def fsdp2_modules(root: torch.nn.Module) -> list[Any]:
    """Those that `fully_shard` was given, within `root` or around it, since one around it may own its parameters."""
    own = set(root.modules())
    sharded = [module for module in list(_module_state_mapping) if isinstance(module, FSDPModule)]
    return [module for module in sharded if not own.isdisjoint(module.modules())]


def check_gathered(root: torch.nn.Module, modules: Iterable[Any]) -> None:
    """Refuses a change that was made to a gathered copy among `modules`, since only the shards are sent."""
    for group in _gathered_groups(modules):
        for parameter in filter(_differs, group.fsdp_params):
            # Otherwise it is the shard that has changed, by a step after the forward pass that left the copy.
            if (
                not group._post_forward_indices
                or parameter.unsharded_param._version
                or any(getattr(module, "merged_adapters", None) for module in root.modules())
            ):
                name = parameter._param_fqn or parameter._module_info.param_name
                raise InputError(
                    f"{name} differs from its shard, as FSDP2 does not keep changes to a gathered "
                    "parameter. Call reshard() before changing it; LoRA needs no merge_adapter() to be sent"
                )


def _gathered_groups(modules: Iterable[Any]) -> Iterator[Any]:
    for module in modules:
        state = module._get_fsdp_state()
        groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
        yield from (group for group in groups if group and group.is_unsharded)


def _differs(parameter: Any) -> bool:
    shard, gathered = local_part(parameter.sharded_param), local_part(parameter.unsharded_param)
    if not shard.numel() or not shard.untyped_storage().nbytes():
        return False
    mesh = parameter.mesh_info
    ranks, rank = getattr(mesh, "shard_mesh_size", 1), getattr(mesh, "shard_mesh_rank", 0)
    return not same_values(gathered.detach().chunk(ranks, parameter.fsdp_placement.dim)[rank], shard)
