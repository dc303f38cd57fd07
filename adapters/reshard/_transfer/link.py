"""What joins a trainer to one engine replica. Trainer rank 0 sends commands, and the engine's ranks follow them.

alone        Connect, and then RunUpdate for each update
in fan-out   JoinFanOut, and then RunUpdate for each update. If either fails: HealthCheck, and one of the two anew.
"""

import json
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from reshard._core import Session, host_identity
from reshard._errors import Error, InputError, PeerError
from reshard._options import SHARED, Options
from reshard._rendezvous.bootstrap import Rendezvous
from reshard._rendezvous.messages import JoinRequest, JoinResult, Rank
from reshard._rendezvous.wire import MalformedError
from reshard._report import Report
from reshard._transfer import commands
from reshard._transfer.callbacks import SinkCallbacks, SourceCallbacks
from reshard._transfer.channel import AGREED, ControlChannel
from reshard._transfer.commands import Command, Connect, HealthCheck, Heartbeat, JoinFanOut, RunUpdate
from reshard._transfer.connection import Connection
from reshard._transfer.delays import Delays
from reshard._transfer.fanout import FanOutGroup
from reshard._transfer.lease import TrainerRank
from reshard._transfer.negotiate import NegotiatedLayouts, may_use_nccl, negotiate
from reshard._utils.deadline import Deadline

GRACE_SECONDS = 10.0  # What a process still gets to answer in, once a fan-out has waited out the timeout.
HEARTBEAT_SECONDS = 2.0
CHECKING_HEALTH = "going on after a failure in fan-out"


class Link(ControlChannel):
    """The weights travel by a connection of its own or by that of a FanOutGroup, and it never has both."""

    def __init__(self, rendezvous: Rendezvous, replica: int, options: Options, trainer: TrainerRank | None) -> None:
        super().__init__(rendezvous, options.timeout)
        self.replica = replica
        self.sinks: list[SinkCallbacks] = []  # The replica's ranks in this process.
        self.fan_out: FanOutGroup | None = None
        self.was_planned = False  # It has had a connection since the ranks joined.
        self.delays = Delays()  # Of the update that is under way.
        self._options = options
        self._trainer = trainer
        self._layouts: NegotiatedLayouts | None = None
        self._connection: Connection | None = None

    @property
    def layouts(self) -> NegotiatedLayouts:
        assert self._layouts
        return self._layouts

    def interrupt(self) -> None:
        """Its fan-out then fails too, and the other replicas go on in another."""
        super().interrupt()
        if fan_out := self.fan_out:
            fan_out.interrupt()

    def _request(self) -> JoinRequest:
        options: dict[str, Any] = {"timeout": self._options.timeout}
        given = [self._options, *(one.options for one in self.sinks)]
        for key in SHARED:
            values = {getattr(own, key) for own in given} - {getattr(Options, key)}
            if len(values) > 1:
                raise InputError(f"the option {key} has several values in one process: {values!r:.400}")
            if values:
                options[key] = json.loads(json.dumps(values.pop()))  # As the other requests will have it.
        if any(one.sink.needs_power_of_two_scales() for one in self.sinks):
            options["power_of_two_scales"] = True
        ranks = {
            "trainer": [Rank(self._trainer.rank, self._trainer.world_size)] if self._trainer else [],
            "engine": [Rank(one.rank, one.world_size) for one in self.sinks],
        }
        config = next((one.sink.config_json() for one in self.sinks if one.rank == 0), None)
        return JoinRequest(self.replica, ranks, host_identity(), options, config)

    def _open(self, deadline: Deadline) -> Session:
        with self.delays.connecting():
            return super()._open(deadline)

    def _on_join(self, session: Session, joined: JoinResult) -> None:
        self._layouts = negotiate(session, joined, self._options, self._trainer, self.sinks)

    def _on_drop(self) -> None:
        self._disconnect()
        self._layouts, self.was_planned = None, False

    def _disconnect(self) -> None:
        connection, fan_out, self._connection, self.fan_out = self._connection, self.fan_out, None, None
        if connection:
            connection.close()
        if fan_out:
            fan_out.close()

    def _use_fan_out(self, fan_out: FanOutGroup) -> None:
        self._disconnect()
        self.fan_out = fan_out
        if self._interrupted.is_set():
            fan_out.interrupt()

    def _connect_alone(self, session: Session) -> None:
        # Whatever is put right after a failure must be described again.
        with self.delays.connecting(), self._dropping_on_failure():
            self._disconnect()
            self._connection = Connection(session, self.layouts, [self.replica], may_use_nccl([self.layouts]))
            self._connection.open(self.layouts.joined, self._interrupted)
        self.was_planned = True

    def _health_check_seconds(self) -> float:
        timeout = self.layouts.options.timeout
        return min(timeout, GRACE_SECONDS) if self.fan_out and self.fan_out.has_timed_out else timeout


class TrainerLink(Link):
    def __init__(self, rendezvous: Rendezvous, replica: int, options: Options, trainer: TrainerRank) -> None:
        super().__init__(rendezvous, replica, options, trainer)
        self._last_command = 0.0
        self.last_step = 0.0  # When a command other than a heartbeat was last due.

    def join(self) -> None:
        """Begins each update. It joins the replica and negotiates, unless that has been done."""
        self.delays = Delays()
        with self._in_use():
            pass

    def connect_alone(self) -> None:
        """Gives the replica a connection of its own, unless it has one."""
        with self._in_use() as session:
            if not self._connection:
                self._command(Connect())
                self._connect_alone(session)

    def update_alone(self, version: int, source: SourceCallbacks) -> Report:
        with self._in_use():
            assert self._connection
            self.announce_update(version)
            return self._connection.update(version, source)

    def announce_update(self, version: int) -> None:
        self.delays.begin_try()
        self._command(RunUpdate(version))

    def join_fan_out(self, fan_out: FanOutGroup) -> None:
        self._use_fan_out(fan_out)
        self._command(JoinFanOut(fan_out.group_id, list(fan_out.replicas)))

    def check_health(self, check_source: Callable[[], object]) -> None:
        """After its fan-out has failed, this raises if a rank of the replica or of the trainer is lost or at fault."""

        def answer() -> str:
            check_source()
            return ""

        with self._in_use() as session:
            self.check()
            self._command(HealthCheck())
            session.gather(CHECKING_HEALTH, answer, self._health_check_seconds())

    def heartbeat(self) -> None:
        """Keeps the replica from giving up while it waits for others. Any thread may call it, and often."""
        if self._lock.acquire(blocking=False):
            try:
                silence = time.monotonic() - self._last_command
                if self._layouts and silence > min(self._layouts.options.timeout / 4, HEARTBEAT_SECONDS):
                    self._command(Heartbeat())
            finally:
                self._lock.release()

    def _command(self, command: Command) -> None:
        """If the link has ended, that shows in what follows."""
        if not isinstance(command, Heartbeat):
            self.last_step = time.monotonic()
        with self._lock, suppress(PeerError):
            if self._session and self._layouts and self._layouts.joined.process == 0:
                membership = self._layouts.membership
                self._session.announce(commands.encode(command), range(membership.trainer_ranks, membership.size))
                self._last_command = time.monotonic()


class EngineLink(Link):
    def __init__(self, rendezvous: Rendezvous, sink: SinkCallbacks) -> None:
        super().__init__(rendezvous, sink.replica, sink.options, None)
        self.sinks = [sink]
        self._next: Command | None = None  # It came early.
        self._fan_out_error: Error | None = None  # Until the health check.
        self._sink_error: BaseException | None = None  # If that was the cause.

    def connect(self) -> None:
        with self._in_use() as session:
            while not self.was_planned and (command := self._await_command(session)) is not None:
                self._follow(session, command)
        if not self.was_planned:
            raise PeerError(f"trainer rank 0 planned no update within {self._timeout:g} s; connect() can wait again")

    def receive(self) -> Report:
        """It goes on if a fan-out fails through another replica, as the trainer then sends again."""
        self.delays = Delays()
        with self._in_use() as session:
            while (command := self._await_command(session)) is not None:
                if isinstance(command, RunUpdate):
                    self.delays.begin_try()
                if report := self._follow(session, command):
                    return self.delays.added_to(report)
        raise PeerError(f"trainer rank 0 began no update within {self._timeout:g} s; receive() can wait again")

    def _on_drop(self) -> None:
        super()._on_drop()
        self._next = self._fan_out_error = self._sink_error = None

    def _await_command(self, session: Session) -> Command | None:
        seconds = self._health_check_seconds() if self._fan_out_error else self._timeout
        self._listen(session, seconds)
        command, self._next = self._next, None
        if command is None and self._fan_out_error:
            raise PeerError(f"no answer from trainer rank 0 within {seconds:g} s, after this: {self._fan_out_error}")
        return command

    def _listen(self, session: Session, seconds: float) -> None:
        # Rank 0 has a timeout in which to leave a failed fan-out. Its heartbeats are another thread's.
        end = time.monotonic() + seconds + self.layouts.options.timeout if self._fan_out_error else math.inf
        while self._next is None and (text := session.await_announcement(seconds)) is not None:
            if not isinstance(command := commands.decode(text), Heartbeat):
                self._next = command
            elif time.monotonic() > end:
                return

    def _follow(self, session: Session, command: Command) -> Report | None:
        def check_link() -> None:
            self._listen(session, 0)
            if self._next is not None:
                raise PeerError("trainer rank 0 has given up on the fan-out")

        match command:
            case Connect():
                self._connect_alone(session)
            case RunUpdate(version) if self._connection:
                return self._connection.update(version, None)
            case JoinFanOut(_, replicas) if self.replica in replicas:
                self._use_fan_out(fan_out := FanOutGroup(self._rendezvous, self.layouts, command, False))
                with self.delays.connecting(), self._deferring_failure(is_update=False):
                    fan_out.connect(check_link)
                    self.was_planned = True
            case RunUpdate(version) if self.fan_out:
                with self._deferring_failure(is_update=True):
                    return self.fan_out.update(version, None, check_link)
            case HealthCheck():
                self._fan_out_error = None
                self.check()
                session.gather(CHECKING_HEALTH, self._raise_sink_error)
            case _:
                raise MalformedError("trainer rank 0 has sent a command that does not apply")
        return None

    @contextmanager
    def _deferring_failure(self, *, is_update: bool) -> Iterator[None]:
        """The health check decides whether the failure of a fan-out is this replica's."""
        try:
            yield
        except Error as error:
            self._fan_out_error = error
            self._sink_error = error.__cause__ if is_update and isinstance(error, AGREED) else None

    def _raise_sink_error(self) -> str:
        error, self._sink_error = self._sink_error, None
        if error:
            raise error
        return ""
