"""What reshard uses of Megatron-Bridge, and how its releases from 0.5 to 0.8 differ in that."""

import copy
import dataclasses
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from reshard._errors import InputError

Task = Any  # A WeightConversionTask.
# A mapping's process groups, each with its name in a model's pg_collection.
GROUPS = {"pp_group": "pp", "ep_group": "ep", "_tp_group": "tp", "_etp_group": "expt_tp"}


class Bridge:
    """Bridge's mappings for one architecture. It is given a config alone, so it opens no file and no connection."""

    def __init__(self, config: str, chunks: list[nn.Module], hub_names: Iterable[str]) -> None:
        """Where the hub has two forms of a model, Bridge takes the one that `hub_names` show."""
        from megatron.bridge.models.conversion import model_bridge, param_mapping
        from megatron.bridge.models.conversion.auto_bridge import AutoBridge
        from megatron.bridge.models.hf_pretrained.state import StateDict

        self.config, self._chunks = _config_from(json.loads(config, object_hook=_decoded)), chunks
        try:
            self._bridge = AutoBridge.from_hf_config(self.config)._model_bridge
        except ValueError as error:
            raise InputError(f"it has no bridge for the architectures {self.config.architectures}") from error
        self._api, self._mapping_type = model_bridge, param_mapping.MegatronParamMapping
        state = StateDict(dict.fromkeys(hub_names, torch.empty(0, device="meta")))
        self._bridge.hf_config = self.config
        self._bridge.hf_pretrained = SimpleNamespace(config=self.config, state=state)
        self._registry = self._bridge.mapping_registry()
        self._bridge.hf_pretrained = self.config

    def task(self, stage: int, name: str, module: nn.Module) -> Task | None:
        """Bridge's own list of tasks would take a collective, and in 0.8 fail for one weight that it does not know."""
        global_name = self._api._megatron_local_name_to_global(self._chunks, self._chunks[0].config, name, stage)
        if (mapping := self._registry.megatron_to_hf_lookup(global_name)) is None:
            return None
        vars(module).setdefault("config", self._chunks[0].config)
        return self._api.WeightConversionTask(name, global_name, mapping, vp_stage=stage, megatron_module=module)

    def with_groups(self, mapping: Any, groups: Mapping[str, Any]) -> Any:
        """Returns a copy of `mapping` that uses `groups`. Before 0.6, those that it delegates to do not inherit any."""
        mapping = copy.copy(mapping)
        delegates = {key: one for key, one in vars(mapping).items() if isinstance(one, self._mapping_type)}
        vars(mapping).update(groups, **{key: self.with_groups(one, groups) for key, one in delegates.items()})
        if make := getattr(mapping, "_get_or_create_mapping", None):
            mapping._get_or_create_mapping = lambda kind: self.with_groups(make(kind), groups)
        return mapping

    def export(self, tasks: Sequence[tuple[Task, torch.Tensor]]) -> Iterator[tuple[str, torch.Tensor]]:
        """Runs the mappings, stacks experts, and applies the architecture's last changes."""
        given = []
        for task, weight in tasks:
            # From 0.6 on, an expert whose task has a type is not quantised as the published one is.
            typed = {"weight_dtype": weight.dtype} if hasattr(task, "weight_dtype") and task.mapping.is_expert else {}
            given.append(dataclasses.replace(task, param_weight=weight, **typed))
        yield from self._bridge.stream_weights_megatron_to_hf(
            self._chunks,
            self.config,
            cpu=False,
            show_progress=False,
            conversion_tasks=given,
            merge_adapter_weights=False,
        )

    def revised(
        self, task: Task, tensors: dict[str, torch.Tensor], checkpoint: Mapping[str, torch.Tensor]
    ) -> Iterable[torch.Tensor]:
        """The architecture's last changes to `tensors`, as they are if Bridge has a `checkpoint` at hand."""
        changed: dict[str, torch.Tensor] = self._bridge.maybe_modify_converted_hf_weight(task, tensors, checkpoint)
        return changed.values()


def is_stacked(mapping: Any) -> bool:
    return bool(getattr(mapping, "is_grouped_export", False))


class _ByRank(list[torch.Tensor]):
    """As much of a stack of tensors as Bridge uses. A real one would be traced twice."""

    ndim = 1

    @property
    def shape(self) -> tuple[int]:
        return (len(self),)


def as_gathered(expert: torch.Tensor, ep: Any, elsewhere: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """Returns an expert as Bridge stacks it: together with one of each other rank of `ep`."""
    if ep.size() == 1:
        return expert
    gathered = _ByRank([elsewhere(expert)] * ep.size())
    gathered[ep.rank()] = expert
    return gathered


def _decoded(fields: dict[str, Any]) -> Any:
    """transformers writes infinity as an object."""
    return float(fields["__float__"]) if fields.keys() == {"__float__"} else fields


def _config_from(fields: dict[str, Any]) -> Any:
    """A model with code of its own gets transformers' plain config, so that none of that code is fetched or run."""
    from transformers import CONFIG_MAPPING, PretrainedConfig

    if fields.get("model_type") in CONFIG_MAPPING:
        return CONFIG_MAPPING[fields["model_type"]].from_dict(fields)
    nested = {key: _config_from(one) for key, one in fields.items() if isinstance(one, dict) and "model_type" in one}
    return PretrainedConfig(**(fields | nested))
