import json
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch.distributed as dist

from reshard import _gloo
from reshard._core import Layout, Session, host_identity
from reshard._cuda import stream_handle
from reshard._errors import InputError, PeerError, SystemError
from reshard._layout import Offer
from reshard._line import Line
from reshard._lora import agree_on_frozen, once_merged
from reshard._meeting.cards import Card, Meeting
from reshard._meeting.venue import Venue
from reshard._meeting.wire import checked, parse, text_of
from reshard._options import SHARED, Options
from reshard._oversize import refuse_oversize
from reshard._patience import Patience
from reshard._ports import SinkPort, SourcePort, TrainerRank
from reshard._report import Audit, Report

OVERLAP = (
    "a send that does not block cannot use NCCL, which may deadlock with the trainer's own collectives; let it block, "
    'or use Options(transport="network")'
)


class Link(Line):
    """One process's part in joining a trainer to one engine replica."""

    def __init__(self, venue: Venue, replica: int, options: Options, trainer: TrainerRank | None) -> None:
        super().__init__(venue, options.timeout)
        self._replica = replica
        self._options = options
        self._trainer = trainer
        self.sinks: dict[SinkPort, Options] = {}
        self._gloo: _gloo.Gloo | None = None
        self._listeners: Sequence[int] = ()
        self._names: Sequence[str] = ()
        self._is_staged = False  # On every rank of the engine.
        self._fallbacks: dict[str, str] = {}
        self._gpu: int | None = None
        self._uses_nccl = False
        self.await_turn: Callable[[], None] = lambda: None  # Comes before any use of NCCL.

    def host(self, sinks: dict[SinkPort, Options]) -> None:
        """Sets the engine ranks that are in this process. A change takes a new connection."""
        if list(sinks) != list(self.sinks):
            self.close(f"the engine ranks in the process of {self._name} have changed")
            self.sinks = sinks

    def connect(self) -> None:
        with self._in_use():
            pass

    def send(self, version: int, port: SourcePort) -> Report:
        start = None if self.is_connected else time.perf_counter()
        try:
            with self._in_use() as session:
                connecting = since(start)
                if self._uses_nccl:
                    self.await_turn()
                port.objection = self._objection()
                session.announce(version, self._listeners)
                return self._update(session, version, connecting, [port])
        finally:
            port.release()

    def receive(self) -> Report:
        start = None if self.is_connected else time.perf_counter()
        with self._in_use() as session:
            connecting = since(start)
            if (version := session.await_announcement(self._options.timeout)) is not None:
                return self._update(session, version, connecting, [])
        raise PeerError(f"trainer rank 0 began no update within {self._options.timeout:g} s; receive() can wait again")

    def _on_drop(self) -> None:
        if self._gloo:
            self._gloo.close()
        self._gloo = None
        for sink in self.sinks:
            sink.disconnect()

    def _card(self) -> Card:
        options: dict[str, Any] = {"timeout": self._options.timeout}
        for key in SHARED:
            values = {getattr(own, key) for own in (self._options, *self.sinks.values())} - {getattr(Options, key)}
            if len(values) > 1:
                raise InputError(f"the option {key} has several values in one process: {values!r:.400}")
            if values:
                options[key] = json.loads(json.dumps(values.pop()))  # As the other cards will have it.
        if any(sink.sink._wants_power_of_two_scales() for sink in self.sinks):
            options["power_of_two_scales"] = True
        ranks = {
            "trainer": [(self._trainer.rank, self._trainer.world_size)] if self._trainer else [],
            "engine": [(sink.rank, sink.world_size) for sink in self.sinks],
        }
        config = next((sink.sink._config() for sink in self.sinks if sink.rank == 0), None)
        return Card(self._replica, ranks, host_identity(), options, config)

    def _join(self, session: Session, meeting: Meeting, ip: str) -> None:
        roster = meeting.roster
        self._listeners = range(roster.trainer_ranks, len(roster.names)) if meeting.process == 0 else ()
        trainers = [self._trainer] if self._trainer else []
        text = session.assemble(
            "describing the trainer", lambda: {trainer.rank: trainer.describe(roster.config) for trainer in trainers}
        )
        source = Layout.from_json(text)
        aliases = merged(session.gather("listing ties", lambda: json.dumps([dict(one.aliases) for one in trainers])))
        options = replace(self._options, **roster.options)
        offer = Offer(
            once_merged(source.tensors()) if self.sinks else {}, aliases, frozenset(options.only or ()) or None
        )
        text = session.assemble(
            "describing the engine", lambda: {sink.rank: sink.describe(offer) for sink in self.sinks}
        )
        targets = [Layout.from_json(text)] * len(self.sinks) if self.sinks else []
        self._fallbacks = merged(
            session.gather("listing fallbacks", lambda: json.dumps([dict(s.sink._fallbacks()) for s in self.sinks]))
        )
        self._names = roster.names
        self._is_staged = all(session.share("listing stages", "staged" * all(sink.is_staged for sink in self.sinks)))
        if roster.is_networked:
            self._gloo = _gloo.connect(session, meeting, ip, Patience(options.timeout, self._interrupted))
        self._settle_gpus(session, options)
        detours = session.connect(
            [(source, trainer.rank) for trainer in trainers],
            [(target, sink.rank) for target, sink in zip(targets, self.sinks, strict=True)],
            list(self.sinks),
            options,
            self._gpu,
            self._gloo,
            agree_on_frozen(session, source, [trainer.source for trainer in trainers]),
        )
        for detour in detours:
            warnings.warn(f"reshard: {detour}", RuntimeWarning, stacklevel=1)
        refuse_oversize(session, offer, [port.sink for port in self.sinks])
        for sink in self.sinks:
            sink.audit = partial(self._audit, session)

    def _settle_gpus(self, session: Session, options: Options) -> None:
        """Finds this process's GPU and whether any process may use NCCL, and waits until that is safe."""

        def tell_host() -> str:
            gpus = {end.gpu for end in (self._trainer, *self.sinks) if end and end.gpu is not None}
            if len(gpus) > 1:
                raise InputError(
                    f"the ranks in one process must share a GPU, but have cuda:{min(gpus)} and {max(gpus)}"
                )
            self._gpu = min(gpus, default=None)
            return host_identity() if gpus else ""

        def refuse_overlap() -> str:
            if objection := self._objection():
                raise InputError(objection)
            return ""

        hosts = list(filter(None, session.gather("listing GPUs", tell_host)))
        places = {"nccl": len(hosts), "automatic": len(set(hosts))}
        self._uses_nccl = places.get(options.transport, 0) > 1
        if self._uses_nccl:
            session.gather("checking for collectives", refuse_overlap)
            self.await_turn()

    def _objection(self) -> str | None:
        trains_on = self._trainer is not None and self._trainer.trains_on
        return (
            OVERLAP if self._uses_nccl and trains_on and dist.is_initialized() and dist.get_world_size() > 1 else None
        )

    def _audit(self, session: Session, version: int) -> Audit:
        shown = [sink.show() for sink in self.sinks]
        try:
            size, skipped = session.audit(version, [addresses for addresses, _ in shown], stream_handle(self._gpu))
        except SystemError:
            # It stops at the first fault, so none of the ranks here is known to be whole.
            for sink in self.sinks:
                sink.lose_version()
            raise
        return Audit(version=version, bytes=size, skipped=tuple(skipped))

    def _update(self, session: Session, version: int, connecting: float, sources: list[SourcePort]) -> Report:
        fields = session.update(version, sources, list(self.sinks), stream_handle(self._gpu))
        fields["slowest"] = self._names[fields["slowest"]]
        if self._is_staged:
            fields["pause"] = 0.0
        return Report(
            version=version,
            replicas=(self._replica,),
            connect=connecting,
            fallbacks=self._fallbacks,
            **fields,
        )


def since(start: float | None) -> float:
    return 0.0 if start is None else time.perf_counter() - start


def merged(texts: Sequence[str]) -> dict[str, str]:
    """Each text is a list of JSON objects."""
    mappings = (checked(mapping, dict) for text in texts for mapping in parse(text, list))
    return {text_of(key): text_of(value) for mapping in mappings for key, value in mapping.items()}
