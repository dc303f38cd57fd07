"""Fan-out: replicas of one kind share a connection, in which they pass buckets on to one another."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from reshard._core import Session
from reshard._errors import PeerError
from reshard._rendezvous.bootstrap import Rendezvous
from reshard._rendezvous.messages import JoinRequest, JoinResult
from reshard._rendezvous.wire import MalformedError
from reshard._report import Report
from reshard._transfer.callbacks import SourceCallbacks
from reshard._transfer.channel import ControlChannel
from reshard._transfer.connection import Connection
from reshard._transfer.negotiate import NegotiatedLayouts
from reshard._utils.deadline import Deadline

Watch = Callable[[], None]


class FanOutGroup(ControlChannel):
    """Any one process can make it fail for all. So it only moves bytes, and each replica keeps its own link beside it.

    A `watch` looks at those links, and raises if there is no use in waiting for the others to come.
    """

    def __init__(
        self, rendezvous: Rendezvous, ends: NegotiatedLayouts, room: int, replicas: Sequence[int], uses_nccl: bool
    ) -> None:
        super().__init__(rendezvous, ends.options.timeout)
        self.replicas = tuple(replicas)
        self.is_overdue = False  # The last call failed, and only after the timeout.
        self._ends = ends
        self._room = room
        self._uses_nccl = uses_nccl
        self._connection: Connection | None = None

    def connect(self, watch: Watch) -> None:
        with self._under_way(watch):
            pass

    def update(self, version: int, source: SourceCallbacks | None, watch: Watch) -> Report:
        with self._under_way(watch):
            assert self._connection
            return self._connection.update(version, source)

    @contextmanager
    def _under_way(self, watch: Watch) -> Iterator[None]:
        start, self.is_overdue = time.monotonic(), False
        try:
            with self._in_use(watch):
                yield
        except PeerError:
            self.is_overdue = time.monotonic() - start >= self._timeout
            raise

    def _card(self) -> JoinRequest:
        ends, size = self._ends, self._ends.engine_processes
        engine = [
            (self.replicas.index(ends.replica) * size + one.rank, len(self.replicas) * size) for one in ends.sinks
        ]
        ranks = ends.card.ranks | {"engine": engine}
        return JoinRequest(self._room, ranks, ends.card.host, ends.roster.options | {"timeout": self._timeout}, None)

    def _meet(self, deadline: Deadline) -> JoinResult:
        meeting, alone = super()._meet(deadline), self._ends.roster
        trainers, engines = alone.names[: alone.trainer_ranks], alone.names[alone.trainer_ranks :]
        names = trainers + [f"{name} of replica {replica}" for replica in self.replicas for name in engines]
        if len(names) != len(meeting.roster.names):
            raise MalformedError(f"{len(meeting.roster.names)} processes have met, and not {len(names)}")
        return replace(meeting, roster=replace(meeting.roster, names=names))

    def _join(self, session: Session, meeting: JoinResult) -> None:
        self._connection = Connection(session, self._ends, self.replicas, self._uses_nccl)
        self._connection.open(meeting, self._interrupted)

    def _on_drop(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            connection.close()
