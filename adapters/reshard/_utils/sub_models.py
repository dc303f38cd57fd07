"""How a trainer that holds only a language model fits into an engine that also has towers for images or sound."""

import json
import re
from collections.abc import Collection, Container, Iterable
from functools import lru_cache
from typing import NamedTuple


class Nesting(NamedTuple):
    """The prefix `old` of a language model's names becomes `new` within a multimodal model."""

    old: str = ""
    new: str = ""

    def __call__(self, name: str) -> str:
        return self.new + name.removeprefix(self.old) if name.startswith(self.old) else name


NESTINGS = (
    Nesting(),  # Qwen2.5-VL
    Nesting("model.", "model.language_model."),  # Qwen3.5, Gemma 4
    Nesting("", "language_model."),  # Gemma 3, Llama 4
    Nesting("model.", "model.text_model."),  # Idefics3
    Nesting("", "thinker."),  # Qwen-Omni
)

_PROJECTOR = "projector"  # It serves whichever towers there are.
_WORDS = {
    "vision": {"vision", "visual", "vit", "vpm", "image", "img", "video"},
    "audio": {"audio", "speech", "apm"},
    _PROJECTOR: {"projector", "connector", "resampler", "aligner", "merger", "mlp1", "mm"},
    "mtp": {"mtp"},
}
_TOWERS = {"vision", "audio"}


class SubModel(NamedTuple):
    name: str  # Such as "model.visual".
    kind: str  # A key of _WORDS.


def sub_model_of(name: str) -> SubModel | None:
    """Returns the tower, projector or MTP that a tensor belongs to. Nothing within a numbered layer counts as one."""
    steps = name.split(".")
    for count, step in enumerate(steps, 1):
        if step.isdigit():
            break
        if kind := _kind_of(step):
            return SubModel(".".join(steps[:count]), kind)
    return None


def is_in_layer(name: str) -> bool:
    return any(map(str.isdigit, name.split(".")))


def towers_in(names: Iterable[str]) -> set[str]:
    """Returns the kinds of tower to which some of these tensors belong."""
    return _TOWERS & _kinds_in(names)


def towers_of(config: str | None) -> set[str]:
    """Returns the kinds of tower of which the text of a config.json tells."""
    try:
        settings = dict(json.loads((config or "{}").removeprefix("\ufeff")))
    except (ValueError, TypeError):
        return set()
    nested = [value for value in settings.values() if isinstance(value, dict)]
    keys = (key for one in (settings, *nested) for key, value in one.items() if isinstance(value, dict))
    return _TOWERS.intersection(map(_kind_of, keys))


def left_sub_models(missing: Iterable[str], present: Iterable[str], config: str | None) -> dict[str, str]:
    """Of an engine's tensors that are `missing` from a trainer, returns those that may stay, with their sub-models.

    The engine's `config` must tell of the tower, and the trainer must have nothing of its kind among what is `present`.
    A tower without its projector is a mistake, and so is one without some layer.
    """
    found = {name: one for name in missing if (one := sub_model_of(name))}
    held = _kinds_in(present) if found else set()
    kinds = towers_of(config) | {"mtp"}
    if kinds & _TOWERS and not held & _TOWERS:
        kinds.add(_PROJECTOR)
    return {name: one.name for name, one in found.items() if one.kind in kinds - held}


def name_among(name: str, held: Container[str]) -> str:
    """Returns the name of a trainer's tensor among those that an engine has `held`, or else its own."""
    return next((nested for nesting in NESTINGS if (nested := nesting(name)) in held), name)


def left_unchanged(
    missing: Collection[str], present: Iterable[str], excluded: Collection[str], config: str | None
) -> dict[str, str]:
    """Like `left_sub_models`, but a tensor that the user has `excluded` may stay as well, under its own name."""
    chosen = {name_among(name, missing) for name in excluded}.intersection(missing)
    return {name: name for name in chosen} | left_sub_models(missing, present, config)


def _kinds_in(names: Iterable[str]) -> set[str]:
    return {one.kind for one in map(sub_model_of, names) if one}


@lru_cache(1024)
def _kind_of(step: str) -> str | None:
    words = re.split("[_-]", step.lower())
    return next((kind for kind, known in _WORDS.items() if not known.isdisjoint(words)), None)
