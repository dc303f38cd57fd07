"""Which part of the hub's tensors each weight is. A family says so, or else Megatron-Bridge, which also checks it."""

import json
import logging
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from reshard._core import describe_megatron_rank
from reshard._errors import InputError, some_of
from reshard._layout import Buffer
from reshard._trainers.megatron import bridge
from reshard._trainers.megatron.bridge.check import compare
from reshard._trainers.megatron.bridge.trace import BridgeTrace
from reshard._trainers.megatron.inventory import ChunkInventory, is_tied, language_model_of
from reshard._utils.log import log

_CHOICE = "RESHARD_MEGATRON_MAPPING"


class Description(NamedTuple):
    buffers: Sequence[Buffer]  # One for each weight, and then one for each tensor that `trace` computes.
    aliases: Mapping[str, str]
    trace: BridgeTrace | None = None


def describe(inventory: ChunkInventory, config: str, origin: str) -> Description:
    """`origin` says whose `config` it is. This runs no collective."""
    choice, chunk = os.environ.get(_CHOICE, ""), inventory.chunks[0]
    if choice not in ("", "family", "bridge"):
        raise InputError(f'{_CHOICE} must be "family" or "bridge", not {choice!r}')
    if choice != "bridge" and (description := _from_family(inventory, config, origin)):
        if not choice and bridge.is_imported():
            _check(inventory, config, description.buffers)
        return description
    if choice == "bridge" or (not choice and bridge.has_built(chunk)):
        return _from_bridge(inventory, config, origin)
    why_not = f"{_CHOICE} is family" if choice else "Megatron-Bridge has not built the model"
    raise InputError(
        f"no family describes the model_type {json.loads(config).get('model_type')!r} of {origin}, and {why_not}. "
        f"Write a family (docs/families.md); or, if Bridge's export is right for this model, set {_CHOICE}=bridge"
    )


def _from_family(inventory: ChunkInventory, config: str, origin: str) -> Description | None:
    settings, weights = _settings(inventory.chunks[0]), inventory.weights
    try:
        found = describe_megatron_rank(config, origin, settings, [(w.name, w.shards) for w in weights])
    except InputError as error:
        raise _refusal(inventory, str(error)) from None
    if found is None:
        return None
    if inventory.flaws:
        raise _refusal(inventory, "")
    pieces, aliases = found
    return Description([Buffer(w.name, w.dtype, w.shape, own) for w, own in zip(weights, pieces, strict=True)], aliases)


def _refusal(inventory: ChunkInventory, complaint: str) -> InputError:
    """A flaw comes first, since it may be why the family has refused."""
    remedy = f". To go by Megatron-Bridge's mappings in place of the family, set {_CHOICE}=bridge"
    return InputError(next(iter(inventory.flaws), complaint) + remedy * bridge.has_built(inventory.chunks[0]))


def _settings(chunk: Any) -> dict[str, int]:
    """The language model's, and under "vision." those of a tower that is a Megatron model."""
    model, tower = language_model_of(chunk), getattr(getattr(chunk, "vision_model", None), "config", None)
    given = vars(model.config) | {f"vision.{name}": one for name, one in getattr(tower, "__dict__", {}).items()}
    given["share_embeddings_and_output_weights"] = is_tied(chunk)
    given["is_hybrid_model"] = any(kind.__name__ in ("HybridModel", "MambaModel") for kind in type(model).__mro__)
    # Megatron-Bridge's configs have this too, and it may count the padding.
    given.pop("vocab_size", None)
    return {name: int(value) for name, value in given.items() if isinstance(value, int)}


def _from_bridge(inventory: ChunkInventory, config: str, origin: str) -> Description:
    try:
        trace = BridgeTrace(inventory, config)
    except InputError as error:
        raise InputError(f"Megatron-Bridge cannot export the model that {origin} describes: {error}") from error
    if trace.failures:
        weight, failure = next(iter(trace.failures.items()))
        raise InputError(
            f"{weight} cannot be read in place by Megatron-Bridge's mappings, since {failure}. Describe the model with "
            "a family (docs/families.md), or send what Bridge's export_hf_weights() gives"
        )
    _require_fit(inventory.chunks[0], trace.config, origin)
    buffers = [Buffer(w.name, w.dtype, w.shape, trace.pieces[w.name]) for w in inventory.weights]
    return Description(
        buffers + [one.buffer for one in trace.computed], trace.aliases, trace if trace.computed else None
    )


def _require_fit(chunk: Any, config: Any, origin: str) -> None:
    """Bridge goes by the model's own settings. These are those that an engine would not find out by a shape."""
    text, own = config.get_text_config(), language_model_of(chunk).config
    for name in "hidden_size", "num_attention_heads":
        if (theirs := getattr(text, name, None)) not in (None, getattr(own, name)):
            raise InputError(f"the Megatron model has {name} {getattr(own, name)}, but {origin} has {theirs}")
    ties = {one.tie_word_embeddings for one in (config, text) if hasattr(one, "tie_word_embeddings")}
    if ties == {True} and not is_tied(chunk):
        raise InputError(f"the Megatron model has a head of its own, but {origin} has tie_word_embeddings")


def _check(inventory: ChunkInventory, config: str, buffers: Sequence[Buffer]) -> None:
    """Bridge has the last word only on a model that it has built. Of any other, the family may well know better."""
    is_bridges = bridge.has_built(inventory.chunks[0])
    level = logging.WARNING if is_bridges else logging.INFO
    names = (piece.name for buffer in buffers for piece in buffer.pieces)
    try:
        disagreements, unchecked = compare(buffers, BridgeTrace(inventory, config, names))
    except Exception as error:  # A check that cannot be made says nothing against the model.
        _log(inventory, level, f"Megatron-Bridge has not checked the model's family: {error}")
        return
    if disagreements:
        weight, how = next(iter(disagreements.items()))
        text = f"the model's family and Megatron-Bridge disagree about {weight}: {how}"
        remedy = f"Set {_CHOICE} to bridge or family, whichever is right for this model"
        if is_bridges:
            raise InputError(f"{text}. Bridge has built the model, so the family is likely wrong. {remedy}")
        _log(inventory, logging.WARNING, f"{text}. Bridge has not built the model, so the family is used. {remedy}")
    elif unchecked:
        why = next(iter(unchecked.values()))
        text = f"Megatron-Bridge has not checked the model's family for {some_of(list(unchecked))}: {why}"
        _log(inventory, level, text)
    else:
        _log(inventory, logging.INFO, "Megatron-Bridge confirms the model's family for this rank's weights")


def _log(inventory: ChunkInventory, level: int, text: str) -> None:
    """One rank of each pipeline stage speaks for it."""
    group = getattr(getattr(language_model_of(inventory.chunks[0]), "pg_collection", None), "tp_dp_cp", None)
    log.log(level if group is None or group.rank() == 0 else logging.DEBUG, "%s", text)
