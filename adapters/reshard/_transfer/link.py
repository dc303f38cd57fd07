"""What joins a trainer to one engine replica. The trainer's end leads, and the engine's follows its orders."""

import json
import math
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from reshard._core import Session, host_identity
from reshard._errors import Error, InputError, PeerError
from reshard._options import SHARED, Options
from reshard._rendezvous.bootstrap import Rendezvous
from reshard._rendezvous.messages import JoinRequest, JoinResult
from reshard._rendezvous.wire import MalformedError
from reshard._report import Report
from reshard._transfer import commands
from reshard._transfer.callbacks import SinkCallbacks, SourceCallbacks, TrainerRank
from reshard._transfer.channel import AGREED, ControlChannel
from reshard._transfer.commands import Command, Connect, HealthCheck, Heartbeat, JoinFanOut, RunUpdate
from reshard._transfer.connection import Connection
from reshard._transfer.delays import Delays
from reshard._transfer.fanout import FanOutGroup
from reshard._transfer.negotiate import NegotiatedLayouts, describe, may_use_nccl
from reshard._utils.deadline import Deadline

# What a process still gets to answer in, once a convoy has waited out the timeout.
OVERTIME_SECONDS = 10.0
MOST_SILENT_SECONDS = 2.0
DEBRIEFING = "going on after a failure in fan-out"


class Link(ControlChannel):
    """The weights travel by a connection of its own or by a convoy's, and it never has both."""

    def __init__(self, rendezvous: Rendezvous, replica: int, options: Options, trainer: TrainerRank | None) -> None:
        super().__init__(rendezvous, options.timeout)
        self.replica = replica
        self.sinks: dict[SinkCallbacks, Options] = {}
        self.convoy: FanOutGroup | None = None
        self.ticket = ""  # All trainer ranks have the same, and a new one for each convoy.
        self.was_planned = False  # Since the ranks met.
        self.delays = Delays()  # Of the update that is under way.
        self._options = options
        self._trainer = trainer
        self._met: tuple[JoinResult, NegotiatedLayouts] | None = None
        self._connection: Connection | None = None

    @property
    def ends(self) -> NegotiatedLayouts:
        assert self._met
        return self._met[1]

    def host(self, sinks: dict[SinkCallbacks, Options]) -> None:
        """Sets the engine ranks that are in this process. A change takes a new meeting."""
        if list(sinks) != list(self.sinks):
            self.close(f"the engine ranks in the process of {self._name} have changed")
            self.sinks = sinks

    def interrupt(self) -> None:
        """Its convoy then fails too, and the other replicas go on in another."""
        super().interrupt()
        if convoy := self.convoy:
            convoy.interrupt()

    def _card(self) -> JoinRequest:
        options: dict[str, Any] = {"timeout": self._options.timeout}
        for key in SHARED:
            values = {getattr(own, key) for own in (self._options, *self.sinks.values())} - {getattr(Options, key)}
            if len(values) > 1:
                raise InputError(f"the option {key} has several values in one process: {values!r:.400}")
            if values:
                options[key] = json.loads(json.dumps(values.pop()))  # As the other cards will have it.
        if any(sink.sink.needs_power_of_two_scales() for sink in self.sinks):
            options["power_of_two_scales"] = True
        ranks = {
            "trainer": [(self._trainer.rank, self._trainer.world_size)] if self._trainer else [],
            "engine": [(sink.rank, sink.world_size) for sink in self.sinks],
        }
        config = next((sink.sink.config_json() for sink in self.sinks if sink.rank == 0), None)
        return JoinRequest(self.replica, ranks, host_identity(), options, config)

    def _connect(self, deadline: Deadline) -> Session:
        with self.delays.connecting():
            return super()._connect(deadline)

    def _join(self, session: Session, meeting: JoinResult) -> None:
        ends = describe(session, meeting.card, meeting.roster, self._options, self._trainer, list(self.sinks))
        self._met = meeting, ends
        self.ticket = session.share("naming the link", secrets.token_hex(16) * (meeting.process == 0))[0]

    def _on_drop(self) -> None:
        self._disconnect()
        self._met, self.was_planned = None, False

    def _disconnect(self) -> None:
        connection, convoy, self._connection, self.convoy = self._connection, self.convoy, None, None
        if connection:
            connection.close()
        if convoy:
            convoy.close()

    def _take_seat(self, convoy: FanOutGroup) -> None:
        self._disconnect()
        self.convoy = convoy
        if self._interrupted.is_set():
            convoy.interrupt()

    def _plan(self, session: Session) -> None:
        assert self._met
        meeting, ends = self._met
        # Whatever is put right after a failure must be described again.
        with self.delays.connecting(), self._dropping_on_failure():
            self._disconnect()
            self._connection = Connection(session, ends, [self.replica], may_use_nccl([ends]))
            self._connection.open(meeting, self._interrupted)
        self.was_planned = True

    def _patience_after_setback(self) -> float:
        """How long to wait for an answer, where the convoy has just failed."""
        timeout = self.ends.options.timeout
        return min(timeout, OVERTIME_SECONDS) if self.convoy and self.convoy.is_overdue else timeout


class TrainerLink(Link):
    def __init__(self, rendezvous: Rendezvous, replica: int, options: Options, trainer: TrainerRank) -> None:
        super().__init__(rendezvous, replica, options, trainer)
        self._last_order = 0.0
        self.last_step = 0.0  # When an order other than Heartbeat was last due.

    def meet(self) -> None:
        self.delays = Delays()
        with self._in_use():
            pass

    def plan(self) -> None:
        """Unless it has a connection of its own."""
        with self._in_use() as session:
            if not self._connection:
                self._tell(Connect())
                self._plan(session)

    def send(self, version: int, source: SourceCallbacks) -> Report:
        """After `plan`."""
        with self._in_use():
            assert self._connection
            self.announce(version)
            return self._connection.update(version, source)

    def announce(self, version: int) -> None:
        self.delays.begin_try()
        self._tell(RunUpdate(version))

    def board(self, convoy: FanOutGroup, order: JoinFanOut) -> None:
        self._take_seat(convoy)
        self.ticket = str(order.room)
        self._tell(order)

    def debrief(self, look: Callable[[], object]) -> None:
        """After its convoy has failed: raises if a rank of this replica or of the trainer is lost or at fault."""

        def answer() -> str:
            look()
            return ""

        with self._in_use() as session:
            self.check()
            self._tell(HealthCheck())
            session.gather(DEBRIEFING, answer, self._patience_after_setback())

    def hold(self) -> None:
        """From any thread, and often: keeps the replica from giving up while it waits for others."""
        if self._lock.acquire(blocking=False):
            try:
                silence = time.monotonic() - self._last_order
                if self._met and silence > min(self.ends.options.timeout / 4, MOST_SILENT_SECONDS):
                    self._tell(Heartbeat())
            finally:
                self._lock.release()

    def _tell(self, order: Command) -> None:
        """If the link has ended, that shows in what follows."""
        if not isinstance(order, Heartbeat):
            self.last_step = time.monotonic()
        with self._lock, suppress(PeerError):
            if self._session and self._met and (meeting := self._met[0]).process == 0:
                engines = range(meeting.roster.trainer_ranks, len(meeting.roster.names))
                self._session.announce(commands.encode(order), engines)
                self._last_order = time.monotonic()


class EngineLink(Link):
    def __init__(self, rendezvous: Rendezvous, replica: int, options: Options) -> None:
        super().__init__(rendezvous, replica, options, None)
        self._next: Command | None = None  # It came early.
        self._setback: Error | None = None  # Of the convoy, until the debriefing.
        self._fault: BaseException | None = None  # The sink's, if that was the cause.

    def connect(self) -> None:
        with self._in_use() as session:
            while not self.was_planned and (order := self._await_order(session)) is not None:
                self._obey(session, order)
        if not self.was_planned:
            raise PeerError(f"trainer rank 0 planned no update within {self._timeout:g} s; connect() can wait again")

    def receive(self) -> Report:
        """It outlasts a convoy that fails through another replica, as the trainer then sends again."""
        self.delays = Delays()
        with self._in_use() as session:
            while (order := self._await_order(session)) is not None:
                if isinstance(order, RunUpdate):
                    self.delays.begin_try()
                if report := self._obey(session, order):
                    return self.delays.added_to(report)
        raise PeerError(f"trainer rank 0 began no update within {self._timeout:g} s; receive() can wait again")

    def _on_drop(self) -> None:
        super()._on_drop()
        self._next = self._setback = self._fault = None

    def _await_order(self, session: Session) -> Command | None:
        seconds = self._patience_after_setback() if self._setback else self._timeout
        self._listen(session, seconds)
        order, self._next = self._next, None
        if order is None and self._setback:
            raise PeerError(f"no answer from trainer rank 0 within {seconds:g} s, after this: {self._setback}")
        return order

    def _listen(self, session: Session, seconds: float) -> None:
        # Rank 0 has a timeout in which to leave a failed convoy. Its Holds come from another thread, and prove nothing.
        deadline = time.monotonic() + seconds + self.ends.options.timeout if self._setback else math.inf
        while self._next is None and (text := session.await_announcement(seconds)) is not None:
            if not isinstance(order := commands.decode(text), Heartbeat):
                self._next = order
            elif time.monotonic() > deadline:
                return

    def _obey(self, session: Session, order: Command) -> Report | None:
        def watch() -> None:
            self._listen(session, 0)
            if self._next is not None:
                raise PeerError("trainer rank 0 has given up on the meeting")

        match order:
            case Connect():
                self._plan(session)
            case RunUpdate(version) if self._connection:
                return self._connection.update(version, None)
            case JoinFanOut(room, replicas) if self.replica in replicas:
                self._take_seat(convoy := FanOutGroup(self._rendezvous, self.ends, room, replicas, False))
                with self.delays.connecting(), self._outlasting(is_update=False):
                    convoy.connect(watch)
                    self.was_planned = True
            case RunUpdate(version) if self.convoy:
                with self._outlasting(is_update=True):
                    return self.convoy.update(version, None, watch)
            case HealthCheck():
                self._setback = None
                self.check()
                session.gather(DEBRIEFING, self._confess)
            case _:
                raise MalformedError("trainer rank 0 spoke out of turn")
        return None

    @contextmanager
    def _outlasting(self, *, is_update: bool) -> Iterator[None]:
        try:
            yield
        except Error as error:
            self._setback = error
            self._fault = error.__cause__ if is_update and isinstance(error, AGREED) else None

    def _confess(self) -> str:
        fault, self._fault = self._fault, None
        if fault:
            raise fault
        return ""
