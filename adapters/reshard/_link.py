import json
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch.distributed as dist

from reshard._core import Layout, Session, host_identity
from reshard._errors import Error, InputError, PeerError, SystemError
from reshard._gloo import Gloo
from reshard._layout import Offer
from reshard._meeting.cards import Card, Meeting
from reshard._meeting.venue import Venue
from reshard._options import SHARED, Options
from reshard._oversize import refuse_oversize
from reshard._patience import Patience
from reshard._ports import SinkPort, SourcePort, TrainerRank
from reshard._report import Report

# All processes raise these together, and the connection stays as it was.
AGREED = (InputError, SystemError)


class Link:
    """One process's part in joining a trainer to one engine replica. After a PeerError it connects anew."""

    def __init__(self, venue: Venue, replica: int, options: Options, trainer: TrainerRank | None) -> None:
        self._venue = venue
        self._replica = replica
        self._options = options
        self._trainer = trainer
        self.sinks: dict[SinkPort, Options] = {}
        self._interrupted = threading.Event()
        self._lock = threading.RLock()
        self._is_busy = False
        self._session: Session | None = None
        self._gloo: Gloo | None = None
        self._name = ""
        self._listeners: Sequence[int] = ()
        self._fallbacks: dict[str, str] = {}

    def host(self, sinks: dict[SinkPort, Options]) -> None:
        """Sets the engine ranks that are in this process. A change takes a new connection."""
        if list(sinks) != list(self.sinks):
            self.close(f"the engine ranks in the process of {self._name} have changed")
            self.sinks = sinks

    def connect(self) -> None:
        with self._in_use():
            self._connect()

    def send(self, version: int, port: SourcePort) -> Report:
        try:
            with self._in_use():
                session, connecting = self._connect()
                with self._dropping_on_failure(AGREED):
                    session.announce(version, self._listeners)
                    return self._report(version, connecting, session.update(version, [port], list(self.sinks)))
        finally:
            port.release()

    def receive(self) -> Report:
        with self._in_use():
            session, connecting = self._connect()
            with self._dropping_on_failure(AGREED):
                if (version := session.await_announcement()) is not None:
                    return self._report(version, connecting, session.update(version, [], list(self.sinks)))
        raise PeerError(f"the trainer began no update within {self._options.timeout:g} s; receive() can wait again")

    def interrupt(self) -> None:
        """From any thread. The call that is under way fails, or else the next does, unless the link is closed first."""
        self._interrupted.set()
        if session := self._session:
            session.interrupt()

    def close(self, reason: str | None = None) -> None:
        """From any thread, and even from a signal handler or a sink, in the midst of this thread's own call."""
        self.interrupt()
        with self._lock:
            if not self._is_busy:
                self._drop(reason or f"{self._name} has closed the connection")

    def _drop(self, reason: str) -> None:
        if self._session:
            self._session.close(reason)
        if self._gloo:
            self._gloo.close()
        for sink in self.sinks:
            sink.disconnect()
        self._session = self._gloo = None
        self._interrupted.clear()

    def _patience(self) -> Patience:
        return Patience(self._options.timeout, self._interrupted)

    def _card(self) -> Card:
        options: dict[str, Any] = {}
        for key in SHARED:
            values = {getattr(own, key) for own in (self._options, *self.sinks.values())} - {getattr(Options, key)}
            if len(values) > 1:
                raise InputError(f"the option {key} has several values in one process: {values!r:.400}")
            if values:
                options[key] = json.loads(json.dumps(values.pop()))  # As the other cards will have it.
        ranks = {
            "trainer": [(self._trainer.rank, self._trainer.world_size)] if self._trainer else [],
            "engine": [(sink.rank, sink.world_size) for sink in self.sinks],
        }
        config = next((sink.sink._config() for sink in self.sinks if sink.rank == 0), None)
        return Card(ranks, host_identity(), options, config)

    def _join(self, meeting: Meeting) -> Session:
        roster = meeting.roster
        self._name = roster.names[meeting.process]
        self._listeners = range(roster.trainer_ranks, len(roster.names)) if meeting.process == 0 else ()
        # Trainer rank 0 reaches the engine by the way that the engine's last rank came.
        ip = meeting.wires[-1].socket.getsockname()[0] if meeting.wires else ""
        descriptors = [wire.socket.detach() for wire in meeting.wires]
        self._session = session = Session(meeting.process, roster.names, descriptors, self._options.timeout)
        if self._interrupted.is_set():
            session.interrupt()

        trainers = [self._trainer] if self._trainer else []
        text = session.assemble(
            "describing the trainer", lambda: {trainer.rank: trainer.describe(roster.config) for trainer in trainers}
        )
        source = Layout.from_json(text)
        aliases = merged(session.gather("listing ties", lambda: json.dumps([dict(one.aliases) for one in trainers])))
        options = replace(self._options, **roster.options)
        offer = Offer(source.tensors() if self.sinks else {}, aliases, frozenset(options.only or ()) or None)
        text = session.assemble(
            "describing the engine", lambda: {sink.rank: sink.describe(offer) for sink in self.sinks}
        )
        targets = [Layout.from_json(text)] * len(self.sinks) if self.sinks else []
        self._fallbacks = merged(
            session.gather("listing fallbacks", lambda: json.dumps([dict(s.sink._fallbacks()) for s in self.sinks]))
        )

        def open_gloo() -> str:
            store = dist.PrefixStore(str(roster.gloo_prefix), meeting.open_store())
            self._gloo = Gloo(store, meeting.process, len(roster.names), ip, self._patience())
            return ""

        if roster.gloo_prefix:
            session.gather("connecting Gloo", open_gloo)
        session.connect(
            [(source, trainer.rank) for trainer in trainers],
            [(target, sink.rank) for target, sink in zip(targets, self.sinks, strict=True)],
            list(self.sinks),
            options,
            self._gloo,
        )
        refuse_oversize(session, offer, [port.sink for port in self.sinks])
        return session

    def _connect(self) -> tuple[Session, float]:
        """Also returns how long that took."""
        if self._session:
            return self._session, 0.0
        start = time.perf_counter()
        with self._dropping_on_failure():
            session = self._join(self._venue.meet(self._replica, self._card(), self._patience()))
        return session, time.perf_counter() - start

    def _report(self, version: int, connecting: float, fields: dict[str, Any]) -> Report:
        pause = fields["prepare"] + fields["stream"] + fields["commit"]
        return Report(version=version, connect=connecting, pause=pause, fallbacks=self._fallbacks, **fields)

    @contextmanager
    def _in_use(self) -> Iterator[None]:
        with self._lock:
            if self._is_busy:
                raise InputError("an update cannot begin from within another")
            self._is_busy = True
            try:
                yield
            finally:
                self._is_busy = False

    @contextmanager
    def _dropping_on_failure(self, harmless: tuple[type[Error], ...] = ()) -> Iterator[None]:
        try:
            yield
        except harmless:
            raise
        except BaseException as error:
            self._drop(str(error) if isinstance(error, Error) else f"{self._name} left with {error!r}")
            raise


def merged(texts: Sequence[str]) -> dict[str, str]:
    """Each text is a list of JSON objects."""
    return {key: value for text in texts for mapping in json.loads(text) for key, value in mapping.items()}
