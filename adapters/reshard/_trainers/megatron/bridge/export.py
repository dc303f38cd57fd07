"""Runs Megatron-Bridge's export of one rank's weights, on a copy of its modules and without the other ranks."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn

from reshard._errors import InputError
from reshard._trainers.megatron.bridge.releases import GROUPS, Bridge, Task, as_gathered, is_stacked
from reshard._trainers.megatron.inventory import ChunkInventory, is_tied, language_model_of, wrappers

EMBEDDING = "embedding.word_embeddings.weight"
_HEAD = "output_layer.weight"

# Makes what another rank would have in the place of a tensor.
Elsewhere = Callable[[torch.Tensor], torch.Tensor]


class Exported(NamedTuple):
    name: str
    tensor: torch.Tensor
    weight: str  # The last that Bridge had converted.


class _Held(NamedTuple):
    """A weight's place in the copy of the modules."""

    table: dict[str, Any]
    key: str
    attributes: dict[str, Any]  # Such as partition_dim.


class _Group(NamedTuple):
    """Stands in for a process group, of which only this rank is there."""

    ranks: int = 1
    own: int = 0
    elsewhere: Elsewhere = torch.zeros_like

    def size(self) -> int:
        return self.ranks

    def rank(self) -> int:
        return self.own

    def allgather(self, outputs: Sequence[Sequence[torch.Tensor]], inputs: Sequence[torch.Tensor], *_: Any) -> None:
        others = self.elsewhere(inputs[0])
        for rank, output in enumerate(outputs[0]):
            output.copy_(inputs[0] if rank == self.own else others)


class Export:
    """The live modules are left alone, since the trainer may be running them."""

    def __init__(self, inventory: ChunkInventory, config: str, hub_names: Iterable[str] = ()) -> None:
        self.tasks: dict[str, Task] = {}  # These and the next are by the weights' names.
        self.failures: dict[str, str] = {}
        self._held: dict[str, _Held] = {}
        self._weight = ""  # The one being converted.
        self._elsewhere: Elsewhere = torch.zeros_like
        self._groups = getattr(language_model_of(inventory.chunks[0]), "pg_collection", None)
        names = inventory.names_by_place()
        found: list[tuple[str, int, str, nn.Module]] = []
        seen: set[int] = set()

        def copied(module: nn.Module, stage: int, prefix: str) -> nn.Module:
            twin = object.__new__(type(module))
            vars(twin).update(vars(module), _parameters=dict(module._parameters), _buffers=dict(module._buffers))
            for table, twins in (module._parameters, twin._parameters), (module._buffers, twin._buffers):
                for key, tensor in twins.items():
                    if (name := names.get((id(table), key))) is None or tensor is None:
                        continue
                    if id(tensor) not in seen and not _is_copy(inventory.chunks[stage], prefix + key):
                        found.append((name, stage, prefix + key, twin))
                    seen.add(id(tensor))
                    attributes = {key: one for key, one in vars(tensor).items() if isinstance(one, int | str)}
                    self._held[name] = _Held(twins, key, attributes)
                    twins[key] = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")  # type: ignore[assignment]
            children = ((key, child) for key, child in module._modules.items())
            vars(twin)["_modules"] = {
                key: None if child is None else copied(wrappers(child)[-1], stage, f"{prefix}{key}.")
                for key, child in children
            }
            return twin

        chunks = [copied(chunk, stage, "") for stage, chunk in enumerate(inventory.chunks)]
        with self._naming_failures():
            self._bridge = Bridge(config, chunks, hub_names)
            self.config = self._bridge.config
            for self._weight, stage, name, module in found:
                if task := self._bridge.task(stage, name, module):
                    self.tasks[self._weight] = dataclasses.replace(task, mapping=self._alone(task.mapping))
                else:
                    self.failures[self._weight] = "it has no mapping for it"

    def run(self, weights: Mapping[str, torch.Tensor], elsewhere: Elsewhere = torch.zeros_like) -> list[Exported]:
        """Exports `weights`, which it marks as the model's are. Those whose mapping raises are noted in `failures`."""
        self._weight, self._elsewhere = "", elsewhere
        before = {name: self._held[name].table[self._held[name].key] for name in weights}
        try:
            self._install(weights)
            tasks = [(task, weights[name]) for name, task in self.tasks.items() if name in weights]
            with self._naming_failures():
                return [
                    Exported(name, self._without_padding(tensor), self._weight)
                    for name, tensor in self._bridge.export(tasks)
                ]
        finally:
            self._install(before)

    def revised(self, output: Exported, checkpoint: Mapping[str, torch.Tensor]) -> Iterable[torch.Tensor]:
        """What `output` becomes if Bridge has the `checkpoint` that the model was loaded from. `run` gives it none."""
        self._weight, task = output.weight, self.tasks[output.weight]
        if is_stacked(task.mapping):
            return ()
        with self._naming_failures():
            return self._bridge.revised(task, {output.name: output.tensor}, checkpoint)

    def _install(self, weights: Mapping[str, torch.Tensor]) -> None:
        for name, tensor in weights.items():
            table, key, attributes = self._held[name]
            vars(tensor).update(attributes)
            table[key] = tensor

    def _alone(self, mapping: Any) -> Any:
        """Its mapping converts only this rank's expert, on this stage. What TP gathers is made by `elsewhere`."""
        weight, groups = self._weight, {key: self._stand_in(mapping, key) for key in GROUPS} | {"pp_group": _Group()}
        inner = self._bridge.with_groups(mapping, groups | {"ep_group": _Group()})

        def convert(tensor: torch.Tensor, module: nn.Module) -> dict[str, Any]:
            self._weight = weight
            try:
                converted: dict[str, Any] = inner.megatron_to_hf(tensor, module)
            except Exception as error:
                self.failures[weight] = f"its {type(mapping).__name__} raised {_described(error)}"
                return {}
            if not is_stacked(mapping):
                return converted
            return {name: as_gathered(one, groups["ep_group"], self._elsewhere) for name, one in converted.items()}

        outer = self._bridge.with_groups(mapping, groups)
        outer.megatron_to_hf = convert
        return outer

    def _stand_in(self, mapping: Any, key: str) -> _Group:
        group = getattr(self._groups, GROUPS[key], None) or getattr(mapping, key)
        return _Group() if group is None else _Group(group.size(), group.rank(), lambda like: self._elsewhere(like))

    def _without_padding(self, tensor: torch.Tensor) -> torch.Tensor:
        """Bridge leaves the vocabulary's padding on before 0.8, and since then under names that it does not know."""
        task = self.tasks.get(self._weight)
        if not task or not task.global_param_name.endswith((EMBEDDING, _HEAD, "output_layer.bias")):
            return tensor
        table, key, _ = self._held[self._weight]
        is_padded = tensor.shape[:1] == (len(table[key]) * task.mapping.tp_size,)
        return tensor[: getattr(self.config.get_text_config(), "vocab_size", None)] if is_padded else tensor

    @contextmanager
    def _naming_failures(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"it raised {_described(error)}" + f", at {self._weight}" * bool(self._weight)) from error


def _is_copy(chunk: Any, name: str) -> bool:
    """Whether Megatron keeps this weight equal to the first stage's embedding, so that Bridge does not export it."""
    if name.endswith(EMBEDDING):
        return not getattr(chunk, "pre_process", True)
    return name.endswith(_HEAD) and is_tied(chunk)


def _described(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
