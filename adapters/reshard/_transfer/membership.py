"""Which replicas take part in an update. They come and go, so the trainer's ranks agree on it before each one.

An update goes to the replicas that are connected, those whose ranks all wait for one, and those that are expected. A
replica is expected from the start or from when it joins, until it leaves or is lost while another carries on.
"""

import json
import secrets
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from reshard._errors import Error, InputError, PeerError
from reshard._options import Options
from reshard._rendezvous.bootstrap import Rendezvous
from reshard._rendezvous.messages import TRAINER_GROUP, JoinRequest, Rank, ReplicaNumber
from reshard._rendezvous.server import RendezvousServer
from reshard._rendezvous.wire import number_of, parse
from reshard._transfer.callbacks import SinkCallbacks
from reshard._transfer.channel import ControlChannel
from reshard._transfer.lease import TrainerRank
from reshard._transfer.link import GRACE_SECONDS, TrainerLink
from reshard._utils.deadline import POLL_SECONDS, start_thread

# Between two commands to replicas, a rank waits for others a few times at most: as in the three phases of an update.
MOST_TIMEOUTS_IN_A_STEP = 4


@dataclass(frozen=True)
class View:
    """What one trainer rank knows."""

    chosen: list[ReplicaNumber]  # By the caller, if it chose.
    expected: list[ReplicaNumber]
    connected: list[ReplicaNumber]
    waiting: list[ReplicaNumber]  # At the address, or in this process.
    dead: dict[ReplicaNumber, str]  # Since the last update, each with the reason.
    left: dict[ReplicaNumber, str]
    nonce: str  # Rank 0 draws one for each update.


class Straggler(NamedTuple):
    """The trainer rank that came last."""

    rank: int
    lag: float  # The longest that another waited for it, in seconds.


class Participants(NamedTuple):
    """Every trainer rank gets the same."""

    replicas: list[int]
    lost: dict[int, str]  # Those whose loss this update raises, each with the reason.
    straggler: Straggler
    nonce: str


class TrainerGroup(ControlChannel):
    """The trainer's ranks among themselves."""

    def __init__(self, rendezvous: Rendezvous, timeout: float, trainer: TrainerRank) -> None:
        super().__init__(rendezvous, timeout)
        self._ranks = {"trainer": [Rank(trainer.rank, trainer.world_size)], "engine": []}
        self._name = f"trainer rank {trainer.rank}"

    def all_gather(self, own: View) -> tuple[list[View], Straggler]:
        with self._in_use() as session:
            start = time.perf_counter_ns()
            texts = session.share("beginning an update", json.dumps(vars(own)))
            waited = str(time.perf_counter_ns() - start)
            if isinstance(self._rendezvous, RendezvousServer):
                self._rendezvous.forget_cancellations()  # All ranks have come, and none can leave before the next step.
            waits = [number_of(parse(text, int), 0, 1 << 63) for text in session.share("listing replicas", waited)]
            views = {text: parse(text, View) for text in set(texts)}
        last = waits.index(min(waits))
        return [views[text] for text in texts], Straggler(last, (max(waits) - waits[last]) / 1e9)

    def _request(self) -> JoinRequest:
        return JoinRequest(TRAINER_GROUP, self._ranks, "", {"timeout": self._timeout}, None)


class ReplicaLinks:
    """A trainer rank's links, by replica."""

    def __init__(self, rendezvous: Rendezvous, count: int, options: Options, trainer: TrainerRank) -> None:
        self.rendezvous = rendezvous
        self.trainer = trainer
        self.is_interrupted = False
        self._server = rendezvous if isinstance(rendezvous, RendezvousServer) else None
        self._options = options
        self._trainer_group = TrainerGroup(rendezvous, options.timeout, trainer)
        self._links: dict[int, TrainerLink] = {}
        self._expected = set(range(count))
        self._closed_here: dict[int, str] = {}  # Replicas whose ranks in this process have left since the last update.
        self._busy_since: float | None = None

    def __getitem__(self, replica: int) -> TrainerLink:
        return self._links.get(replica) or self._links.setdefault(
            replica, TrainerLink(self.rendezvous, replica, self._options, self.trainer)
        )

    def items(self) -> list[tuple[int, TrainerLink]]:
        return sorted(self._links.copy().items())

    def set_local_sinks(self, local: Sequence[SinkCallbacks]) -> None:
        """A replica whose ranks in this process have changed must join anew."""
        for replica in {*self._links, *(one.replica for one in local)}:
            link, sinks = self[replica], [one for one in local if one.replica == replica]
            if sinks != link.sinks:
                link.close(f"the engine ranks in the process of trainer rank {self.trainer.rank} have changed")
                link.sinks = sinks
                if not sinks:
                    self._closed_here[replica] = (
                        f"the engine ranks in trainer rank {self.trainer.rank} have been closed"
                    )

    def sync_membership(self, chosen: Sequence[int] | None) -> Participants:
        """Every trainer rank calls it."""
        try:
            views, straggler = self._trainer_group.all_gather(self._view(chosen))
        except BaseException as error:
            reason = self._trainer_group.reason_for(error)  # The engines cannot tell which trainer rank is at fault.
            for _, link in self.items():
                link.drop(reason)
            if self._server:
                self._server.reject_all(error if isinstance(error, Error) else PeerError(reason))
            raise
        first = views[0]
        for rank, view in enumerate(views):
            if view.chosen != first.chosen:
                ours, theirs = first.chosen or None, view.chosen or None
                raise InputError(f"trainer rank 0 has replicas={ours}, but trainer rank {rank} has {theirs}")

        # Only rank 0 hears from the engines. The others hear of an ending from it, and perhaps too late for this.
        left = {replica: reason for view in views for replica, reason in view.left.items()}
        endings = left | first.dead
        connected = set.intersection(*(set(view.connected) for view in views))
        present = connected.union(*(view.waiting for view in views))
        self._closed_here = {}
        for replica, link in self.items():
            if replica not in connected:
                link.drop(endings.get(replica, "a trainer rank has lost its connection to this replica"))

        gone = {replica: reason for replica, reason in endings.items() if replica not in present}
        self._expected = set(first.expected)
        wanted = set(first.chosen) or self._expected | present
        if not first.chosen and wanted - gone.keys():
            wanted -= gone.keys() - first.dead.keys()
        self._expect((self._expected | wanted) - gone.keys())
        lost = {replica: gone[replica] for replica in wanted & gone.keys()}
        return Participants(sorted(wanted - gone.keys()), lost, straggler, first.nonce)

    def forget_disconnected(self, replicas: Iterable[int]) -> None:
        """Later updates do not wait for those that this one has lost."""
        self._expect(self._expected - {replica for replica in replicas if not self[replica].is_connected})

    @contextmanager
    def sending_heartbeats(self, is_pending: Callable[[int], bool]) -> Iterator[None]:
        """A replica is not to give up on rank 0 while that waits for another trainer rank, or another replica."""
        is_over = threading.Event()

        def beat() -> None:
            while not is_over.wait(POLL_SECONDS):
                for replica, link in () if self.is_stuck() else self.items():
                    if is_pending(replica):
                        link.heartbeat()

        self._busy_since, thread = time.monotonic(), None
        try:
            thread = start_thread(beat, "reshard-heartbeat", daemon=True) if self._server else None
            yield
        finally:
            is_over.set()
            if thread:
                thread.join()
            self._busy_since = None

    def is_stuck(self) -> bool:
        if (since := self._busy_since) is None:
            return False
        last_step = max([since, *(link.last_step for _, link in self.items())])
        return time.monotonic() - last_step > MOST_TIMEOUTS_IN_A_STEP * self._options.timeout + GRACE_SECONDS

    def interrupt(self) -> None:
        """Any thread may call it. What is under way fails, and so does whatever follows until `close`."""
        self.is_interrupted = True
        self._trainer_group.interrupt()
        for _, link in self.items():
            link.interrupt()

    def close(self) -> None:
        for _, link in self.items():
            link.close()
        self._trainer_group.close()
        self.is_interrupted = False

    def _view(self, chosen: Sequence[int] | None) -> View:
        waiting, nonce = (self._server.waiting_replicas(), secrets.token_hex(16)) if self._server else ([], "")
        view = View(list(chosen or ()), sorted(self._expected), [], waiting, {}, dict(self._closed_here), nonce)
        for replica, link in self.items():
            if link.sinks:
                view.waiting.append(replica)
            if ending := link.ending():
                if self._server:
                    (view.dead if ending.is_sudden else view.left)[replica] = ending.reason
            elif link.is_connected:
                view.connected.append(replica)
        return view

    def _expect(self, replicas: Iterable[int]) -> None:
        """If none is left, the fault may well have been the trainer's, so the same are waited for again."""
        self._expected = set(replicas) or self._expected
