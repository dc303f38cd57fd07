"""Sources for a model that PEFT has given LoRA adapters."""

import math
import sys
from abc import abstractmethod
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from typing import Any
from weakref import ref

import torch

from reshard._errors import InputError
from reshard._layout import Buffer, Piece, TensorInfo, row_major
from reshard._trainers.torch.bases import BaseSamples
from reshard._trainers.torch.hub import HubNames
from reshard._trainers.torch.inventory import Inventory
from reshard._trainers.torch.matching import REMEDY
from reshard._trainers.torch.module import Described, ModuleSource
from reshard._trainers.torch.tree import walk

SAVED_PREFIX = "base_model.model."
# After a matrix's name, these have the core merge an adapter into it.
A, B, SCALE = ".lora_A", ".lora_B", ".lora_scale"


def once_merged(tensors: Mapping[str, TensorInfo]) -> dict[str, TensorInfo]:
    """Returns the tensors that an engine is offered: all but the factors and scales of adapters."""
    return {
        name: info
        for name, info in tensors.items()
        if not (name.endswith((A, B, SCALE)) and name.rpartition(".")[0] in tensors)
    }


def has_adapters(model: torch.nn.Module) -> bool:
    peft: Any = sys.modules.get("peft")
    kinds = (peft.PeftModel, peft.tuners.tuners_utils.BaseTunerLayer) if peft else ()
    return bool(kinds) and any(isinstance(module, kinds) for module in model.modules())


@dataclass(frozen=True)
class Adapted:
    """A layer with one active adapter, which adds `up @ down` to its matrix, or the transpose of that."""

    layer: Any
    adapter: str
    module: str  # Its name in the plain model, with a final dot.
    down: str  # These two are live names.
    up: str
    is_embedding: bool

    def scale(self) -> float:
        """Nothing is left to add once PEFT has merged it itself."""
        return 0.0 if self.layer.merged else float(self.layer.scaling[self.adapter])

    def scale_in(self, configs: Mapping[str, Any]) -> float:
        """What an engine would make of the adapter's config."""
        rank, is_stabilized = self.layer.r[self.adapter], configs[self.adapter].use_rslora
        return float(self.layer.lora_alpha[self.adapter] / (math.sqrt(rank) if is_stabilized else rank))


class Adapters:
    """What PEFT has made of a model, and the names that its tensors had before."""

    def __init__(self, root: torch.nn.Module) -> None:
        from peft import PeftModel
        from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer
        from peft.utils.other import AuxiliaryTrainingWrapper

        self.base = root
        self.adapted: list[Adapted] = []
        self.replaced: list[str] = []  # The live prefixes of modules that are trained whole.
        self._prefixes: dict[str, str | None] = {"": ""}  # None for what the plain model lacks.
        self._active: list[tuple[str, Any, list[str]]] = []
        for prefix, module in walk(root):
            plain = self.plain(prefix)
            if plain is None:
                continue
            if isinstance(module, PeftModel):
                for config in module.peft_config.values():
                    if config.peft_type != "LORA":
                        raise InputError(f"the model has PEFT's {type(config).__name__}, and only LoRA can be sent")
                self._prefixes[prefix + "base_model."] = plain
            elif isinstance(module, BaseTuner):
                self._prefixes[prefix + "model."] = plain
                self.base = self.base if plain else module.model
            elif isinstance(module, BaseTunerLayer):
                self._add_layer(module, prefix, plain)
            elif isinstance(module, AuxiliaryTrainingWrapper):
                self._add_replacement(module, prefix, plain)

    def plain(self, live: str) -> str | None:
        end = len(live)
        while (prefix := live[: live.rfind(".", 0, end) + 1]) not in self._prefixes:
            end = len(prefix) - 1
        plain = self._prefixes[prefix]
        return None if plain is None else plain + live[len(prefix) :]

    def is_current(self) -> bool:
        return all(module.active_adapters == active for _, module, active in self._active)

    def check_enabled(self) -> None:
        for name, module, _ in self._active:
            if module.disable_adapters:
                raise InputError(f"the adapter of {name} is disabled; send outside disable_adapter()")

    def _choose(self, module: Any, name: str, available: Any) -> str | None:
        self._active.append((name, module, list(module.active_adapters)))
        active = [adapter for adapter in module.active_adapters if adapter in available]
        if len(active) > 1:
            raise InputError(f"{name} has the active adapters {', '.join(active)}, and only one can be sent")
        return active[0] if active else None

    def _add_layer(self, layer: Any, prefix: str, plain: str) -> None:
        from peft.tuners.lora import Embedding, Linear

        name = plain.removesuffix(".")
        if not isinstance(layer, Linear | Embedding):
            kind = next(kind for kind in type(layer).__mro__ if not kind.__module__.startswith("torch."))
            raise InputError(f"{name} is a {kind.__module__}.{kind.__name__}, and not plain LoRA on a matrix")
        if layer.base_layer is not layer.get_base_layer():
            raise InputError(f"{name} has one LoRA layer within another, and only one can be sent")
        self._prefixes |= {prefix: None, prefix + "base_layer.": plain}
        if (adapter := self._choose(layer, name, layer.r)) is None:
            return
        if variant := getattr(layer, "lora_variant", {}).get(adapter):
            raise InputError(f"{name} has a {type(variant).__name__}, and only plain LoRA can be sent")
        for setting in "use_dora", "lora_bias":
            if getattr(layer, setting, {}).get(adapter):
                raise InputError(f"{name} has {setting}, and only plain LoRA can be sent")
        is_embedding = isinstance(layer, Embedding)
        pattern = "{}lora_embedding_{}.{}" if is_embedding else "{}lora_{}.{}.weight"
        down, up = (pattern.format(prefix, letter, adapter) for letter in "AB")
        self.adapted.append(Adapted(layer, adapter, plain, down, up, is_embedding))

    def _add_replacement(self, wrapper: Any, prefix: str, plain: str) -> None:
        from peft.utils.other import ModulesToSaveWrapper

        name = plain.removesuffix(".")
        if not isinstance(wrapper, ModulesToSaveWrapper):
            raise InputError(f"{name} is a {type(wrapper).__name__}, and only plain LoRA can be sent")
        adapter = self._choose(wrapper, name, wrapper.modules_to_save)
        used = prefix + (f"modules_to_save.{adapter}." if adapter else "original_module.")
        self._prefixes |= {prefix: None, used: plain}
        self.replaced += [used] if adapter else []


class PeftSource(ModuleSource):
    def acquire(self, version: int) -> Sequence[torch.Tensor]:
        tensors = super().acquire(version)
        self._adapters.check_enabled()
        return tensors

    def _is_current(self) -> bool:
        return super()._is_current() and self._adapters.is_current()

    def _inspect(self) -> None:
        inventory, adapters = Inventory(self._model), Adapters(self._model)
        self._adopt(inventory, self._offer(inventory, adapters))
        self._adapters = adapters

    @abstractmethod
    def _offer(self, inventory: Inventory, adapters: Adapters) -> Described:
        """What it offers of the model as it is now."""


class MergingSource(PeftSource):
    """Offers the plain model's tensors, and beside them the factors that the core merges into them as it sends."""

    def frozen(self) -> Set[str]:
        return self._frozen_names

    def _offer(self, inventory: Inventory, adapters: Adapters) -> Described:
        live = inventory.describe()
        names, aliases = with_ties(inventory, {name: adapters.plain(name) for name in live_names(inventory, live)})
        plain = [replace(buffer, pieces=list(renamed(buffer, names))) for buffer in live]
        hub = HubNames(adapters.base, plain, aliases)
        tied = {*aliases, *aliases.values()}

        straight: dict[str, str] = {}
        turned: dict[str, str] = {}
        scales: list[Piece] = []
        for one in adapters.adapted:
            weight = one.module + "weight"
            if weight in tied:
                raise InputError(f"{weight} has an adapter and is tied to another tensor, so it cannot be merged")
            if hub.is_rearranged(weight):
                raise InputError(f"{weight} has an adapter and another form on the hub, so it cannot be merged")
            name = hub.name(weight)
            if one.is_embedding or one.layer.fan_in_fan_out:
                turned |= {one.down: name + B, one.up: name + A}
            else:
                straight |= {one.down: name + A, one.up: name + B}
            scales.append(Piece(name + SCALE, (), (), len(scales)))

        buffers = []
        for buffer, base in zip(live, map(hub.translate, plain), strict=True):
            factors = [*renamed(buffer, straight), *map(transposed, renamed(buffer, turned))]
            buffers.append(replace(base, pieces=[*base.pieces, *factors]))
        if self._described is None:
            self._frozen_names = find_frozen(inventory, adapters, live, names, hub)
        buffers.append(Buffer("the adapters' scales", torch.float32, (len(scales),), scales))
        ties = {hub.name(alias): hub.name(name) for alias, name in aliases.items()}
        return Described(buffers, ties, hub.without_hub_form)

    def _tensors(self) -> list[torch.Tensor]:
        self._merged = [one.layer.merged for one in self._adapters.adapted]
        scales = [one.scale() for one in self._adapters.adapted]
        return [*super()._tensors(), torch.tensor(scales, dtype=torch.float32, device="cpu")]

    def check_unchanged(self) -> None:
        """PEFT merges through `.data`, which PyTorch does not count."""
        for one, merged in zip(self._adapters.adapted, self._merged, strict=True):
            if one.layer.merged != merged:
                raise InputError(
                    f"the adapter of {one.module}weight was merged or unmerged while the weights were being sent. Let "
                    "send() or wait_released() return before that, and send again"
                )


class AdapterSource(PeftSource):
    """Offers only what PEFT would save, under the names of its file."""

    def acquire(self, version: int) -> Sequence[torch.Tensor]:
        """The engine keeps the base and the scales that it has, so those must stay as they were."""
        tensors = super().acquire(version)
        for one in self._adapters.adapted:
            layer, scale = self._expected[one.module]
            if id(layer()) != id(one.layer):
                raise InputError(
                    f"the LoRA layer of {one.module}weight has been replaced, so its base may have changed, which the "
                    f'adapters alone do not show; send with lora="merged", or give the engine that base, {REMEDY}'
                )
            if not math.isclose(now := one.layer.scaling[one.adapter], scale):
                raise InputError(
                    f"the scale of {one.module}weight was {scale:g} and is now {now:g}, which the adapters alone do "
                    f'not show; send with lora="merged", or give the engine that scale, {REMEDY}'
                )
        for name in self._inventory.trained_names():
            if name in self._unsent:
                raise InputError(
                    f'{self._unsent[name]} is trained, which the adapters alone do not show; send with lora="merged", '
                    "or list its module in modules_to_save"
                )
        held = self._tensors()
        for place, piece in self._bases:
            if self._samples.has_changed(piece, held[place]):
                raise InputError(
                    f"{piece.name} has changed since the first update, as by a merge, which the adapters alone do not "
                    f'show; undo that, send with lora="merged", or give the engine that base, {REMEDY}'
                )
        return tensors

    def _offer(self, inventory: Inventory, adapters: Adapters) -> Described:
        configs = dict(ChainMap(*(vars(module).get("peft_config", {}) for _, module in walk(self._model))))
        for adapter, config in configs.items():
            check_keeps_base(adapter, config)
        if self._described is None:
            self._expected = {one.module: (ref(one.layer), one.scale_in(configs)) for one in adapters.adapted}
            self._samples = BaseSamples()
        live = inventory.describe()
        names: dict[str, str | None] = dict.fromkeys(live_names(inventory, live))
        adapted = {one.module + "weight" for one in adapters.adapted}
        bases = {
            inventory.aliases.get(name, name): plain
            for name in names
            if (plain := adapters.plain(name)) and plain in adapted
        }
        self._bases = [(place, piece) for place, buffer in enumerate(live) for piece in renamed(buffer, bases)]
        for one in adapters.adapted:
            pattern = "lora_embedding_{}" if one.is_embedding else "lora_{}.weight"
            for letter, name in ("A", one.down), ("B", one.up):
                names[name] = SAVED_PREFIX + one.module + pattern.format(letter)
        for name in names:
            if name.startswith(tuple(adapters.replaced)):
                names[name] = f"{SAVED_PREFIX}{adapters.plain(name)}"
        kept, aliases = with_ties(inventory, names)
        self._unsent = {name: plain for name in names if name not in kept and (plain := adapters.plain(name))}
        return Described([replace(buffer, pieces=list(renamed(buffer, kept))) for buffer in live], aliases)


def check_keeps_base(adapter: str, config: Any) -> None:
    if config.bias != "none":
        raise InputError(f"with bias={config.bias!r} the base model is trained too, so send it merged")
    if (start := config.init_lora_weights) not in (True, False, "gaussian", "eva", "orthogonal"):
        raise InputError(f"init_lora_weights={start!r} of {adapter} may have changed the base model, so send it merged")


def live_names(inventory: Inventory, buffers: Sequence[Buffer]) -> list[str]:
    return [*(piece.name for buffer in buffers for piece in buffer.pieces), *inventory.aliases]


def with_ties(inventory: Inventory, names: Mapping[str, str | None]) -> tuple[dict[str, str], dict[str, str]]:
    """Gives each tied tensor the first of its new `names`, and drops what has none. Also returns the aliases."""
    groups = {name: [name] for name in names if name not in inventory.aliases}
    for alias, first in inventory.aliases.items():
        groups[first].append(alias)
    kept = {first: [new for name in group if (new := names[name])] for first, group in groups.items()}
    aliases = {alias: new[0] for new in kept.values() for alias in new[1:]}
    return {first: new[0] for first, new in kept.items() if new}, aliases


def find_frozen(
    inventory: Inventory, adapters: Adapters, live: Sequence[Buffer], names: Mapping[str, str], hub: HubNames
) -> set[str]:
    """Vectors are too small to matter, and some of them change without a gradient."""
    trained = {one.module + "weight" for one in adapters.adapted}
    trained |= {names.get(name, "") for name in inventory.trained_names()}
    replaced = tuple(adapters.replaced)
    untrained = {live: name for live, name in names.items() if name not in trained and not live.startswith(replaced)}
    buffers = (hub.translate(replace(buffer, pieces=list(renamed(buffer, untrained)))) for buffer in live)
    return {piece.name for buffer in buffers for piece in buffer.pieces if len(piece.shape) > 1}


def renamed(buffer: Buffer, names: Mapping[str, str]) -> Iterator[Piece]:
    """Those of its pieces that get a name."""
    return (replace(piece, name=names[piece.name]) for piece in buffer.pieces if piece.name in names)


def transposed(piece: Piece) -> Piece:
    strides = piece.strides or row_major(tuple(map(len, piece.box)))
    return replace(piece, shape=piece.shape[::-1], box=piece.box[::-1], strides=strides[::-1])
