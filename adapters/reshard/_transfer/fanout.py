"""Fan-out: replicas that are alike share a connection, in which they pass buckets on to one another.

Any one process can make that connection fail for all. So it only moves bytes, and each replica keeps its own link.
After a failure, the trainer asks each replica over its link whether it is healthy, and sends again to those that are.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from reshard._core import Session
from reshard._errors import PeerError
from reshard._rendezvous.bootstrap import Rendezvous
from reshard._rendezvous.messages import JoinRequest, JoinResult, Rank
from reshard._rendezvous.wire import MalformedError
from reshard._report import Report, rank_name
from reshard._transfer.callbacks import SourceCallbacks
from reshard._transfer.channel import ControlChannel
from reshard._transfer.commands import JoinFanOut
from reshard._transfer.connection import Connection
from reshard._transfer.negotiate import NegotiatedLayouts
from reshard._utils.deadline import Deadline


class FanOutGroup(ControlChannel):
    """`check_links` looks at the replicas' own links, and raises if there is no use in waiting for the others."""

    def __init__(
        self, rendezvous: Rendezvous, layouts: NegotiatedLayouts, command: JoinFanOut, uses_nccl: bool
    ) -> None:
        super().__init__(rendezvous, layouts.options.timeout)
        self.group_id, self.replicas = command.group_id, tuple(command.replicas)
        self.has_timed_out = False  # In the last call.
        self._layouts = layouts
        self._uses_nccl = uses_nccl
        self._connection: Connection | None = None

    def connect(self, check_links: Callable[[], None]) -> None:
        with self._timed_use(check_links):
            pass

    def update(self, version: int, source: SourceCallbacks | None, check_links: Callable[[], None]) -> Report:
        with self._timed_use(check_links):
            assert self._connection
            return self._connection.update(version, source)

    @contextmanager
    def _timed_use(self, check_links: Callable[[], None]) -> Iterator[None]:
        start, self.has_timed_out = time.monotonic(), False
        try:
            with self._in_use(check_links):
                yield
        except PeerError:
            self.has_timed_out = time.monotonic() - start >= self._timeout
            raise

    def _request(self) -> JoinRequest:
        layouts, own = self._layouts, self._layouts.joined.request
        size, total = layouts.engine_ranks, len(self.replicas) * layouts.engine_ranks
        engine = [Rank(self.replicas.index(layouts.replica) * size + one.rank, total) for one in layouts.sinks]
        options = layouts.membership.options | {"timeout": self._timeout}
        return JoinRequest(self.group_id, own.ranks | {"engine": engine}, own.host, options, None)

    def _join(self, deadline: Deadline) -> JoinResult:
        """Its engine ranks keep the numbers that they have in their replicas."""
        joined, alone = super()._join(deadline), self._layouts.membership
        names = joined.names[: alone.trainer_ranks]
        names += [rank_name(rank, replica) for replica in self.replicas for rank in alone.engine_processes]
        if len(names) != len(joined.names):
            raise MalformedError(f"{len(joined.names)} processes have joined, and not {len(names)}")
        return replace(joined, names=names)

    def _on_join(self, session: Session, joined: JoinResult) -> None:
        self._connection = Connection(session, self._layouts, self.replicas, self._uses_nccl)
        self._connection.open(joined, self._interrupted)

    def _on_drop(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            connection.close()
