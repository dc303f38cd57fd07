"""What a trainer and one replica tell each other first. Any number of connections can be planned from it.

The trainer's ranks describe their buffers. That gives the offer, for which the engine's ranks describe theirs. Each
process then states its Traits, and all come to the same conclusions from those.
"""

import hashlib
import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import NamedTuple

import torch

from reshard._core import Layout, Session
from reshard._errors import InputError
from reshard._layout import Buffer, Offer
from reshard._options import SHARED, WHEN_UNSET, Options
from reshard._rendezvous.messages import JoinResult, Membership
from reshard._rendezvous.wire import MalformedError, parse
from reshard._trainers.selection import Selection, selected
from reshard._trainers.torch.lora import once_merged
from reshard._transfer.callbacks import SinkCallbacks
from reshard._transfer.lease import TrainerRank
from reshard._transfer.unused import without_unused

NARROW_TYPES = (torch.bfloat16, torch.float16)


@dataclass(frozen=True, kw_only=True)
class NegotiatedLayouts:
    joined: JoinResult
    trainer: TrainerRank | None
    sinks: list[SinkCallbacks]
    options: Options
    source: Layout
    target: Layout | None  # Only where there are sinks.
    frozen: list[str]
    fallbacks: dict[str, str]
    left_unchanged: tuple[str, ...]
    engine_ranks: int
    is_staged: bool  # On every rank of the engine.
    is_checked: bool  # Against the engine's loader, in the first update.
    gpu: int | None
    gpu_hosts: list[str]  # For each process, its host if it has a GPU.
    fan_out_key: str | None  # Equal for replicas that can share a connection, and None for one that must not.

    @property
    def replica(self) -> int:
        return self.joined.request.group_id

    @property
    def membership(self) -> Membership:
        return self.joined.membership


@dataclass(frozen=True)
class TrainerNames:
    """What a trainer rank adds to its layout."""

    aliases: dict[str, str]
    without_hub_form: list[str]
    kept_in_fp32: dict[str, list[str]]  # By the names of NARROW_TYPES.
    selection: Selection


class Traits(NamedTuple):
    """What a process adds to the layouts. Sets of tensors travel as bits, since a model may have tens of thousands."""

    frozen: str
    read: str  # By the engine's loader.
    read_to_the_end: str
    fallbacks: dict[str, str]
    left_unchanged: list[str]
    sinks: int
    is_staged: bool
    is_checked: bool
    allows_fan_out: bool
    gpu_host: str


def negotiate(
    session: Session, joined: JoinResult, own: Options, trainer: TrainerRank | None, sinks: list[SinkCallbacks]
) -> NegotiatedLayouts:
    """Every process of the session calls it."""
    options = replace(own, **(WHEN_UNSET | joined.membership.options))
    source, offer, names = describe_trainer(session, trainer, joined.membership.config, has_sinks=bool(sinks))
    offer = replace(offer, tensors=once_merged(offer.tensors), only=frozenset(options.only or ()) or None)
    target = session.assemble("describing the engine", lambda: {one.rank: one.describe(offer) for one in sinks})
    if options.skip_unused:
        options = without_unused(options, source, Layout.from_json(target), warns=joined.process == 0)
    offered = [name for name in offer.tensors if offer.only is None or name in offer.only]
    gpus = {end.gpu for end in (trainer, *sinks) if end and end.gpu is not None}

    def own_traits() -> str:
        if len(gpus) > 1:
            raise InputError(f"the ranks in one process must share a GPU, but have cuda:{min(gpus)} and {max(gpus)}")
        frozen = set(trainer.source.frozen()) if trainer and options.digest else set()
        if names is not None:
            frozen = {names[name] for name in frozen if name in names}
        if frozen and (unknown := frozen - source.tensors().keys()):
            raise InputError(f"frozen() names {min(unknown)!r}, which the source does not have")
        reads = [pair for one in sinks for pair in one.sink.loader_reads().items()]
        traits = Traits(
            frozen=encode_set(frozen, list(source.tensors()) if frozen else []),
            read=encode_set((name for name, _ in reads), offered),
            read_to_the_end=encode_set((name for name, to_the_end in reads if to_the_end), offered),
            fallbacks={name: reason for one in sinks for name, reason in one.sink.fallback_reasons().items()},
            left_unchanged=sorted({name for one in sinks for name in one.left}),
            sinks=len(sinks),
            is_staged=all(one.staged for one in sinks),
            is_checked=any(one.sink.checks_layout() for one in sinks),
            # Another replica's failure would leave this one incomplete, which an update of some tensors cannot repair.
            allows_fan_out=all(one.allows_fan_out and not one.record.is_partial and not trainer for one in sinks),
            gpu_host=joined.request.host if gpus else "",
        )
        return json.dumps(traits)

    everyone = [parse(text, Traits) for text in session.gather("listing traits", own_traits)]
    session.gather("checking sizes", lambda: check_sizes(offer, offered, everyone) if sinks else "")

    frozen = {one.frozen for one in everyone} - {"0"}
    fallbacks = {name: reason for one in everyone for name, reason in one.fallbacks.items()}
    is_staged = all(one.is_staged for one in everyone)
    gpu_hosts = [one.gpu_host for one in everyone]
    fan_out_key = None
    if options.fan_out and all(one.allows_fan_out for one in everyone):
        # The planner proves only that the target as a whole lacks nothing. For equal layouts, that proves it of each.
        alike = [getattr(options, key) for key in SHARED], is_staged, list(map(bool, gpu_hosts)), fallbacks
        fan_out_key = hashlib.sha256((json.dumps(alike) + target).encode()).hexdigest()
    return NegotiatedLayouts(
        joined=joined,
        trainer=trainer,
        sinks=sinks,
        options=options,
        source=source,
        target=Layout.from_json(target) if sinks else None,
        frozen=decode_union(frozen, list(source.tensors())) if frozen else [],
        fallbacks=fallbacks,
        left_unchanged=tuple(sorted({name for one in everyone for name in one.left_unchanged})),
        engine_ranks=sum(one.sinks for one in everyone),
        is_staged=is_staged,
        is_checked=any(one.is_checked for one in everyone),
        gpu=min(gpus, default=None),
        gpu_hosts=gpu_hosts,
        fan_out_key=fan_out_key,
    )


def describe_trainer(
    session: Session, trainer: TrainerRank | None, config: str | None, *, has_sinks: bool
) -> tuple[Layout, Offer, dict[str, str] | None]:
    """Returns its layout and its offer; and with `exclude` or `rename`, the new names of the tensors that are kept."""
    trainers = [trainer] if trainer else []

    def own_names() -> str:
        if not trainer:
            return ""
        without_hub_form = sorted(trainer.source.without_hub_form())
        kept = {str(dtype): sorted(trainer.source.kept_in_fp32(dtype)) for dtype in NARROW_TYPES}
        return json.dumps(asdict(TrainerNames(dict(trainer.aliases), without_hub_form, kept, trainer.selection)))

    source = Layout.from_json(
        session.assemble("describing the trainer", lambda: {one.rank: one.describe(config) for one in trainers})
    )
    ranks = [parse(text, TrainerNames) for text in session.gather("listing ties", own_names) if text]
    is_selected = any(one.selection for one in ranks)
    offer = Offer(
        source.tensors() if has_sinks or is_selected else {},
        {alias: name for one in ranks for alias, name in one.aliases.items()},
        without_hub_form=frozenset(name for one in ranks for name in one.without_hub_form),
        kept_in_fp32={
            dtype: frozenset(name for one in ranks for name in one.kept_in_fp32.get(str(dtype), ()))
            for dtype in NARROW_TYPES
        },
    )
    if not is_selected:
        return source, offer, None

    # Only the whole model shows that each pattern matches, and that no two tensors get one name.
    names: dict[str, str] = {}

    def select() -> dict[int, Sequence[Buffer]]:
        nonlocal names, offer
        if others := [rank for rank, one in enumerate(ranks) if repr(one.selection) != repr(ranks[0].selection)]:
            raise InputError(f"trainer ranks 0 and {others[0]} were given different values for exclude or rename")
        names, offer = ranks[0].selection.apply(offer)
        return {one.rank: selected(one.describe(config), names) for one in trainers}

    return Layout.from_json(session.assemble("applying exclude and rename", select)), offer, names


def check_sizes(offer: Offer, offered: Sequence[str], everyone: Sequence[Traits]) -> str:
    """Refuses a tensor that is too large for an engine which takes it whole, and whose loaders would cut it unnoticed.

    Each rank's loader reads only its own part, so it takes all of them to see that none reads the end.
    """
    complete = set(decode_union((one.read_to_the_end for one in everyone), offered))
    if cut := [name for name in decode_union((one.read for one in everyone), offered) if name not in complete]:
        shape = list(offer.tensors[cut[-1]].shape)
        raise InputError(f"{cut[-1]} of shape {shape} is too large: no rank of the engine loads all the way to its end")
    return ""


def may_use_nccl(replicas: Sequence[NegotiatedLayouts]) -> bool:
    """Whether any process may, in one connection to these replicas."""
    first, *others = replicas
    engines = (host for one in others for host in one.gpu_hosts[one.membership.trainer_ranks :])
    hosts = list(filter(None, [*first.gpu_hosts, *engines]))
    return {"nccl": len(hosts), "automatic": len(set(hosts))}.get(first.options.transport, 0) > 1


def encode_set(members: Iterable[str], names: Sequence[str]) -> str:
    """Returns a number in hexadecimal, whose bit k says whether names[k] is among `members`."""
    chosen = set(members)
    return f"{int('0' + ''.join('01'[name in chosen] for name in reversed(names)), 2):x}"


def decode_union(texts: Iterable[str], names: Sequence[str]) -> list[str]:
    bits = 0
    for text in texts:
        if not re.fullmatch("[0-9a-f]+", text) or (bits := bits | int(text, 16)) >> len(names):
            raise MalformedError(f"a message has no set of {len(names)} bits")
    return [name for name, bit in zip(names, f"{bits:b}"[::-1], strict=False) if bit == "1"]
