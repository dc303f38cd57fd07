"""What a trainer and one replica tell each other when they meet. Any number of connections can be planned from it."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace

from reshard._core import Layout, Session
from reshard._errors import InputError
from reshard._layout import Offer
from reshard._options import SHARED, WHEN_UNSET, Options
from reshard._rendezvous.messages import JoinRequest, Membership
from reshard._rendezvous.wire import checked, parse, text_of
from reshard._transfer.callbacks import SinkCallbacks, TrainerRank
from reshard._transfer.lora import once_merged
from reshard._transfer.oversize import refuse_oversize
from reshard._transfer.unused import without_unused


@dataclass(frozen=True, kw_only=True)
class NegotiatedLayouts:
    card: JoinRequest  # This process's.
    roster: Membership
    trainer: TrainerRank | None
    sinks: list[SinkCallbacks]
    options: Options
    source: Layout
    target: Layout | None  # Only where there are sinks.
    fallbacks: dict[str, str]
    engine_ranks: int
    is_staged: bool  # On every rank of the engine.
    is_checked: bool  # Against the engine's loader, in the first update.
    gpu: int | None
    gpu_hosts: list[str]  # For each process, its host if it has a GPU.
    kind: str | None
    """Equal for replicas that can share a connection, and None for one that shares with no other."""

    @property
    def replica(self) -> int:
        return self.card.room

    @property
    def engine_processes(self) -> int:
        return len(self.roster.names) - self.roster.trainer_ranks


def describe(
    session: Session,
    card: JoinRequest,
    roster: Membership,
    own: Options,
    trainer: TrainerRank | None,
    sinks: list[SinkCallbacks],
) -> NegotiatedLayouts:
    """Collective."""
    trainers = [trainer] if trainer else []
    options = replace(own, **(WHEN_UNSET | roster.options))
    source = Layout.from_json(
        session.assemble("describing the trainer", lambda: {one.rank: one.describe(roster.config) for one in trainers})
    )
    aliases = merged(session.gather("listing ties", lambda: json.dumps([dict(one.aliases) for one in trainers])))
    offer = Offer(once_merged(source.tensors()) if sinks else {}, aliases, frozenset(options.only or ()) or None)
    target = session.assemble("describing the engine", lambda: {port.rank: port.describe(offer) for port in sinks})
    if options.skip_unused:
        options = without_unused(options, source, Layout.from_json(target), aloud=bool(trainer and trainer.rank == 0))
    refuse_oversize(session, offer, [port.sink for port in sinks])
    fallbacks = merged(
        session.gather("listing fallbacks", lambda: json.dumps([dict(port.sink.fallback_reasons()) for port in sinks]))
    )
    # A letter for each engine rank.
    stages = "".join(session.share("listing stages", "".join("s" if port.is_staged else "-" for port in sinks)))
    is_staged = "-" not in stages
    is_checked = any(session.share("listing checks", "check" * any(port.sink.checks_layout() for port in sinks)))
    gpus = {end.gpu for end in (trainer, *sinks) if end and end.gpu is not None}

    def tell_host() -> str:
        if len(gpus) > 1:
            raise InputError(f"the ranks in one process must share a GPU, but have cuda:{min(gpus)} and {max(gpus)}")
        return card.host if gpus else ""

    gpu_hosts = session.gather("listing GPUs", tell_host)
    # Another replica's failure would leave this one incomplete, and an update of only some tensors cannot mend that.
    stays_apart = any(trainer or port.stays_apart or port.damage.is_partial for port in sinks)
    kind = None
    if options.fan_out and not any(session.share("listing who stays apart", "apart" * stays_apart)):
        # The planner proves only that the target as a whole lacks nothing. For equal layouts, that proves it of each.
        traits = [getattr(options, key) for key in SHARED], is_staged, list(map(bool, gpu_hosts)), fallbacks
        kind = hashlib.sha256((json.dumps(traits) + target).encode()).hexdigest()
    return NegotiatedLayouts(
        card=card,
        roster=roster,
        trainer=trainer,
        sinks=sinks,
        options=options,
        source=source,
        target=Layout.from_json(target) if sinks else None,
        fallbacks=fallbacks,
        engine_ranks=len(stages),
        is_staged=is_staged,
        is_checked=is_checked,
        gpu=min(gpus, default=None),
        gpu_hosts=gpu_hosts,
        kind=kind,
    )


def may_use_nccl(party: Sequence[NegotiatedLayouts]) -> bool:
    """Whether any process may, in one connection to these replicas."""
    first, *others = party
    everywhere = [*first.gpu_hosts, *(host for one in others for host in one.gpu_hosts[one.roster.trainer_ranks :])]
    hosts = list(filter(None, everywhere))
    return {"nccl": len(hosts), "automatic": len(set(hosts))}.get(first.options.transport, 0) > 1


def merged(texts: Sequence[str]) -> dict[str, str]:
    """Each text is a list of JSON objects."""
    mappings = (checked(mapping, dict) for text in texts for mapping in parse(text, list))
    return {text_of(key): text_of(value) for mapping in mappings for key, value in mapping.items()}
