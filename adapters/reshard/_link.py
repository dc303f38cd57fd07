import json
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from reshard import _gloo
from reshard._core import Layout, Session, host_identity
from reshard._errors import InputError, PeerError
from reshard._layout import Offer
from reshard._line import Line
from reshard._lora import once_merged
from reshard._meeting.cards import Card, Meeting
from reshard._meeting.venue import Venue
from reshard._meeting.wire import checked, parse, text_of
from reshard._options import SHARED, Options
from reshard._oversize import refuse_oversize
from reshard._patience import Patience
from reshard._ports import SinkPort, SourcePort, TrainerRank
from reshard._report import Audit, Report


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
        self._fallbacks: dict[str, str] = {}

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
                session.announce(version, self._listeners)
                return self._report(version, connecting, session.update(version, [port], list(self.sinks)))
        finally:
            port.release()

    def receive(self) -> Report:
        start = None if self.is_connected else time.perf_counter()
        with self._in_use() as session:
            connecting = since(start)
            if (version := session.await_announcement(self._options.timeout)) is not None:
                return self._report(version, connecting, session.update(version, [], list(self.sinks)))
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
        if roster.is_networked:
            self._gloo = _gloo.connect(session, meeting, ip, Patience(options.timeout, self._interrupted))
        session.connect(
            [(source, trainer.rank) for trainer in trainers],
            [(target, sink.rank) for target, sink in zip(targets, self.sinks, strict=True)],
            list(self.sinks),
            options,
            self._gloo,
        )
        refuse_oversize(session, offer, [port.sink for port in self.sinks])
        for sink in self.sinks:
            sink.audit = partial(self._audit, session)

    def _audit(self, session: Session, version: int) -> Audit:
        shown = [sink.show() for sink in self.sinks]
        size, skipped = session.audit(version, [addresses for addresses, _ in shown])
        return Audit(version=version, bytes=size, skipped=tuple(skipped))

    def _report(self, version: int, connecting: float, fields: dict[str, Any]) -> Report:
        pause = fields["prepare"] + fields["stream"] + fields["commit"]
        return Report(
            version=version,
            replicas=(self._replica,),
            connect=connecting,
            pause=pause,
            fallbacks=self._fallbacks,
            **fields,
        )


def since(start: float | None) -> float:
    return 0.0 if start is None else time.perf_counter() - start


def merged(texts: Sequence[str]) -> dict[str, str]:
    """Each text is a list of JSON objects."""
    mappings = (checked(mapping, dict) for text in texts for mapping in parse(text, list))
    return {text_of(key): text_of(value) for mapping in mappings for key, value in mapping.items()}
