"""Turns transformers' conversions between a model's names in memory and on the hub into the data that `HubForm` reads.

`tools/hub_data/generate.py` stores it for every architecture, and `backends/models/hub/README.md` describes it.
"""

import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any

from reshard._trainers.torch.hub_corrections import FP32_IN_ENGINES, Data, corrected
from reshard._trainers.torch.tree import walk

_LOOKAROUND = re.compile(r"\(\?(?:=|!|<=|<!)(?:[^()]|\([^()]*\))*\)")
_GROUP = re.compile(r"\((?:[^()]|\([^()]*\))*\)")

# transformers 5 has dropped this level from the towers of CLIP and its kin. The hub has it, and engines need it.
_LEVEL = "vision_model"


def own_class(module: object) -> type | None:
    """Returns the architecture of transformers that `module` is, if any. FSDP2 and users make subclasses."""
    kinds = type(module).__mro__
    if all(kind.__name__ != "PreTrainedModel" for kind in kinds):
        return None
    own = next((kind for kind in kinds if kind.__module__.startswith("transformers.models.")), None)
    return None if own is None or own.__name__.endswith("PreTrainedModel") else own


def describe(model: Any) -> Data:
    """Returns all the data for one model, to use in place of the built-in data."""
    parts = parts_of(model, open_slots=False)
    conversions = {key: rules_of(key) for _, key in parts}
    entry = {"parts": parts, **fp32_of(model, [rule for rules in conversions.values() for rule in rules])}
    return {"models": {model.config.model_type: entry}, "conversions": conversions}


def parts_of(model: Any, open_slots: bool = True) -> list[list[str]]:
    """Lists the modules that have conversions, outermost first, as [prefix of their names, key of the conversions].

    With `open_slots`, one whose architecture the config chooses is [prefix, key in the config, usual type, class].
    """
    from transformers import AutoConfig
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping

    slots = [key for key, kind in model.config.sub_configs.items() if kind is AutoConfig]
    parts: list[list[str]] = []
    for prefix, module in walk(model):
        around = [part for part in parts if prefix.startswith(part[0])]
        if (kind := own_class(module)) is None or any(len(part) > 2 for part in around):
            continue
        config: Any = module.config
        names = kind.__name__, config.model_type
        chosen = [key for key in slots if prefix and type(getattr(model.config, key, None)) is type(config)]
        key = next((name for name in names if get_checkpoint_conversion_mapping(name) is not None), None)
        if key is not None and (any(key == part[1] for part in around) or not rules_of(key)):
            key = None
        # CLIP itself names its tower after the level that the tower has lost.
        if key is not None and not chosen and _lacks_level(key) and f".{prefix}".endswith(f".{_LEVEL}."):
            key = None
        if chosen and open_slots:
            parts.append([prefix, chosen[0], names[1], names[0]])
        elif key is not None:
            parts.append([prefix, key])
    return parts


def fp32_of(model: Any, rules: list[Data], made_so: Iterable[str] = ()) -> Data:
    """Returns texts that are in the hub's names of the tensors that stay in fp32.

    `rules` are all of the model's, and `made_so` the tensors that it makes in fp32 whatever its type.
    """

    def end_of(name: str) -> str:
        return re.sub(r".*\.\d+\.(?!weight$|bias$)", ".", name)

    def on_hub(patterns: set[str]) -> set[str]:
        found = re.compile("|".join(patterns).replace("*", ".*") or "$^").search
        renamed = (_renamed(name, rules) for name in _names(model) if found(name))
        return {end_of(name) for name in renamed if not found(name)} | {
            pattern.replace("\\", "") for pattern in patterns
        }

    in_engines = FP32_IN_ENGINES.get(model.config.model_type, ())
    always = on_hub(model._keep_in_fp32_modules_strict or set()).union(in_engines)
    made = {_renamed(name, rules) for name in made_so}
    others = "\n".join({_renamed(name, rules) for name in _names(model) if made} - made)
    # A whole sub-model may be in fp32, and then the ends of its names would be found in others too.
    choices = ((name.partition(".")[0] + ".", end_of(name), name) for name in made)
    shortest = (next((text for text in texts if text not in others), texts[1]) for texts in choices)
    traits = {
        "fp32": always | {one for one in shortest if not any(text in one for text in always)},
        "fp32_beside_fp16": on_hub(model._keep_in_fp32_modules or set()),
    }
    return {key: sorted(texts) for key, texts in traits.items() if texts}


def _names(model: Any) -> Iterator[str]:
    return (prefix + key for prefix, module in walk(model) for key in (*module._parameters, *module._buffers))


def _renamed(name: str, rules: list[Data]) -> str:
    """It follows the rules that make one tensor of one, and have no wildcard."""
    for rule in rules:
        held, hub = ([side] for side in rule) if isinstance(rule, list) else (rule["held"], rule["hub"])
        if len(hub) == 1 and "if_like" not in rule:
            for one in (one for one in held if one.removeprefix("^") in name):
                name = re.sub(re.escape(one).replace("\\^", "^"), hub[0].removeprefix("^"), name, count=1)
    return name


def _lacks_level(key: str) -> bool:
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping

    changes = filter(_is_change_of_prefix, get_checkpoint_conversion_mapping(key))
    return any(one.prefix_to_remove == _LEVEL for one in changes)


def _is_change_of_prefix(transform: Any) -> bool:
    return type(transform).__name__ == "PrefixChange"


def rules_of(key: str) -> list[Data]:
    """Returns the rules that undo the conversions of a model type or a class, in the order in which they apply."""
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping

    # Other changes of prefix only let a model load another class's checkpoint.
    transforms = [one for one in reversed(get_checkpoint_conversion_mapping(key)) if not _is_change_of_prefix(one)]
    # Converters go first, since they see the names in memory.
    transforms.sort(key=lambda one: not hasattr(one, "operations"))
    rules = [rule for one in transforms for rule in _rules(one)]
    if _lacks_level(key):
        rules.append({"held": ["^"], "hub": [f"^{_LEVEL}."], "last": True})
    return corrected(key, rules)


def _rules(transform: Any) -> list[Data]:
    try:
        return list(_converters(transform) if hasattr(transform, "operations") else _renames(transform))
    except ValueError:
        # What such a pattern may find is refused, by the longest stretch of it that is plain text.
        stretches = (re.findall(r"[\w.]+", regex.replace("\\.", ".")) for regex in transform._original_target_patterns)
        texts = (max(found, key=len, default="") for found in stretches)
        return [{"held": [text], "hub": [text], "steps": [["a regular expression"]]} for text in texts]


def _renames(transform: Any) -> Iterator[Data]:
    kind = type(transform).__name__
    for hub, held in zip(transform._original_source_patterns, transform._original_target_patterns, strict=False):
        if group := _GROUP.search(_LOOKAROUND.sub("", hub)):
            held = held.replace("\\1", group[0])
        anchor = "^" if hub.startswith("^") and not held.startswith("^") else ""
        for ours, theirs in zip(_patterns(anchor + held), itertools.cycle(_patterns(hub)), strict=False):
            if kind not in ("WeightRenaming", "GroupWeightRename"):
                yield {"held": [ours], "hub": [theirs], "steps": [[kind]]}
            elif "inv_freq" not in ours:
                yield [ours, theirs]


def _converters(transform: Any) -> Iterator[Data]:
    held = [_patterns(regex)[0] for regex in transform._original_target_patterns]
    hub = [_patterns(regex.replace("*", r"\d+"))[0] for regex in transform._original_source_patterns]
    first = transform.operations[0]
    if type(first).__name__ == "ErnieFuseAndSplitTextVisionExperts":
        for before, stack in enumerate(held):
            yield {"held": [stack], "hub": hub, "steps": [["stack", before], ["join", first.concat_dim]]}
        return
    rule = {"held": held, "hub": hub, "steps": [_step(operation, held) for operation in transform.operations]}
    # transformers reads such experts either way round, and saves them as it holds them. Engines need the hub's way.
    yield rule | {"hidden_axis": 1 if "down" in held[0] else 2} if getattr(first, "check_dims", False) else rule


def _step(operation: Any, held: list[str]) -> list[Data]:
    """A step that `HubForm` does not know, it refuses by name."""
    match type(operation).__name__:
        case "MergeModulelist" if operation.dim == 0:
            return ["stack"]
        case "Concatenate" if getattr(operation, "num_shards_attribute", None):
            return ["join_numbered", operation.dim, operation.num_shards_attribute]
        case "Concatenate":
            return ["join", operation.dim]
        case "Chunk" | "Split":
            return ["split", operation.dim]
        case "Transpose":
            return ["transpose", operation.dim0, operation.dim1]
        case "Interleave" if not operation.inverse:
            return ["deinterleave", operation.dim]
        case "PermuteForRope" if not operation.inverse:
            wanted = operation.permute_layer_names or [""]
            permuted = [index for index, name in enumerate(held) if any(part in name for part in wanted)]
            return ["rotate_half", operation.subconfig_key or "", permuted]
        case other:
            return [other]


def _patterns(regex: str) -> list[str]:
    """Spells out a regular expression's alternatives, with # for a number and * for any text."""
    regex = _LOOKAROUND.sub("", regex)
    if choice := re.search(r"\((?:\?:)?([^()]*)\)|\[(\w+)\]", regex):
        options = choice[2] or choice[1].split("|")
        spelled = (regex[: choice.start()] + option + regex[choice.end() :] for option in options)
        return [pattern for one in spelled for pattern in _patterns(one)]
    pattern = re.sub(r"(?<!\\)\.[+*]", "*", regex.replace(r"\d+", "#")).replace("\\.", ".").removesuffix("$")
    if not re.fullmatch(r"\^?[\w.#*]*", pattern):
        raise ValueError(f"transformers' pattern {regex!r} has more than names, numbers and alternatives")
    return [pattern]
