"""A trainer rank's links to the replicas, which come and go."""

import threading
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from typing import Any

from reshard._errors import Error, InputError, PeerError, join_errors
from reshard._options import Options
from reshard._rendezvous.bootstrap import Rendezvous
from reshard._report import Report, combine
from reshard._transfer.callbacks import SourceCallbacks, TrainerRank, WeightLease
from reshard._transfer.in_process import LocalReceiver
from reshard._transfer.link import OVERTIME_SECONDS, TrainerLink
from reshard._transfer.scheduler import TransferScheduler, UpdateRequest
from reshard._transfer.trainer_group import Straggler, TrainerGroup, View
from reshard._utils.deadline import POLL_SECONDS, start_thread

# Between two orders to replicas, a rank waits for others a few times at most: as in the three phases of an update.
MOST_TIMEOUTS_IN_A_STEP = 4


class Replicas:
    """An update goes to the replicas that are connected, those whose ranks all wait for one, and the expected.

    A replica is expected from the start or from when it joins, until it leaves or is lost while another carries on.
    """

    def __init__(self, rendezvous: Rendezvous, count: int, options: Options, trainer: TrainerRank) -> None:
        self._rendezvous = rendezvous
        self._options = options
        self._trainer = trainer
        self._crew = TrainerGroup(rendezvous, options.timeout, trainer)
        self._links: dict[int, TrainerLink] = {}
        self._expected = set(range(count))
        self._moved_out: dict[int, str] = {}
        self._straggler = Straggler("", 0.0)  # To the last roll call.
        self._is_stopping = False
        self._busy_since: float | None = None

    def __getitem__(self, replica: int) -> TrainerLink:
        return self._links.get(replica) or self._links.setdefault(
            replica, TrainerLink(self._rendezvous, replica, self._options, self._trainer)
        )

    def items(self) -> list[tuple[int, TrainerLink]]:
        return sorted(self._links.copy().items())

    def host(self, lodgers: Sequence[LocalReceiver]) -> None:
        for replica in {*self._links, *(seat.replica for seat in lodgers)}:
            sinks = {seat.port: seat.options for seat in lodgers if seat.replica == replica}
            if self[replica].sinks and not sinks:
                self._moved_out[replica] = f"the engine ranks in trainer rank {self._trainer.rank} have been closed"
            self[replica].host(sinks)

    def connect(self, chosen: Sequence[int] | None) -> None:
        outcomes: dict[int, Future[None]] = {}
        with self._busy(), self._holding(chosen, outcomes):
            wanted, gone = self._sync_membership(chosen)
            self._run(self._dispatch(wanted, None), gone, outcomes)

    def send(
        self, version: int, lease: WeightLease, chosen: Sequence[int] | None, outcomes: dict[int, Future[Report]]
    ) -> Report:
        """Each replica's part is put in `outcomes` as soon as it ends. Other threads may add futures to wait on."""
        with self._busy(), ExitStack() as stack:
            try:
                with ExitStack() as held:
                    held.callback(SourceCallbacks(lease).release)
                    stack.enter_context(self._holding(chosen, outcomes))
                    wanted, gone = self._sync_membership(chosen)
                    dispatch = self._dispatch(wanted, UpdateRequest(version, lease, self._straggler))
            except BaseException as error:
                for future in outcomes.copy().values():
                    future.set_exception(error)
                raise
            return combine(self._run(dispatch, gone, outcomes))

    def is_stuck(self) -> bool:
        """From any thread: whether the call under way has outlasted all its deadlines, as in a source that hangs."""
        if (since := self._busy_since) is None:
            return False
        last_step = max([since, *(link.last_step for _, link in self.items())])
        return time.monotonic() - last_step > MOST_TIMEOUTS_IN_A_STEP * self._options.timeout + OVERTIME_SECONDS

    def interrupt(self) -> None:
        """From any thread. What is under way fails, and so does whatever follows until `close`."""
        self._is_stopping = True
        self._crew.interrupt()
        for _, link in self.items():
            link.interrupt()

    def close(self) -> None:
        for _, link in self.items():
            link.close()
        self._crew.close()
        self._is_stopping = False

    @contextmanager
    def _busy(self) -> Iterator[None]:
        self._busy_since = time.monotonic()
        try:
            yield
        finally:
            self._busy_since = None

    @contextmanager
    def _holding(self, chosen: Sequence[int] | None, outcomes: Mapping[int, Future[Any]]) -> Iterator[None]:
        """A replica is not to give up on rank 0 while that waits for another trainer rank, or another replica."""
        if self._trainer.rank != 0:
            yield
            return
        is_over = threading.Event()

        def hold() -> None:
            while not is_over.wait(POLL_SECONDS):
                for replica, link in () if self.is_stuck() else self.items():
                    has_ended = replica in outcomes and outcomes[replica].done()
                    if not has_ended and (chosen is None or replica in chosen):
                        link.hold()

        holder = start_thread(hold, "reshard-hold", daemon=True)
        try:
            yield
        finally:
            is_over.set()
            holder.join()

    def _sync_membership(self, chosen: Sequence[int] | None) -> tuple[list[int], dict[int, str]]:
        """The replicas to work with, and those whose loss is to be raised. All trainer ranks get the same."""
        try:
            views, self._straggler = self._crew.sync_membership(self._view(chosen))
        except BaseException as error:
            # The engines cannot tell which trainer rank is at fault.
            for _, link in self.items():
                link.drop(self._crew.reason_for(error))
            self._rendezvous.turn_away(
                None, error if isinstance(error, Error) else PeerError(self._crew.reason_for(error))
            )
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
        self._moved_out = {}
        for replica, link in self.items():
            if replica not in connected:
                link.drop(endings.get(replica, "a trainer rank has lost its connection to this replica"))

        gone = {replica: reason for replica, reason in endings.items() if replica not in present}
        self._expected = set(first.expected)
        wanted = set(first.chosen) or self._expected | present
        if not first.chosen and wanted - gone.keys():
            wanted -= gone.keys() - first.dead.keys()
        self._expect((self._expected | wanted) - gone.keys())
        return sorted(wanted - gone.keys()), {replica: gone[replica] for replica in wanted & gone.keys()}

    def _view(self, chosen: Sequence[int] | None) -> View:
        view = View(
            list(chosen or ()), sorted(self._expected), [], self._rendezvous.waiting(), {}, dict(self._moved_out)
        )
        for replica, link in self.items():
            if link.sinks:
                view.waiting.append(replica)
            if ending := link.ending():
                if self._trainer.rank == 0:
                    (view.dead if ending.is_sudden else view.left)[replica] = ending.reason
            elif link.is_connected:
                view.connected.append(replica)
        return view

    def _expect(self, replicas: Iterable[int]) -> None:
        """If none is left, the fault may well have been the trainer's, so the same are waited for again."""
        self._expected = set(replicas) or self._expected

    def _dispatch(self, replicas: Sequence[int], cargo: UpdateRequest | None) -> TransferScheduler:
        return TransferScheduler(self._rendezvous, [self[replica] for replica in replicas], cargo, self.interrupt)

    def _run(
        self, dispatch: TransferScheduler, gone: Mapping[int, str], outcomes: dict[int, Future[Any]]
    ) -> list[Report]:
        """Ctrl-C stops all replicas before it is raised."""
        if self._is_stopping:
            self.interrupt()  # For the links that are new.
        futures = {replica: outcomes.setdefault(replica, Future()) for replica in [*dispatch.replicas, *gone]}
        for replica, reason in gone.items():
            futures[replica].set_exception(PeerError(reason))
        try:
            dispatch.run(futures)
        except BaseException:
            self.close()
            raise
        self._expect(self._expected - {replica for replica in dispatch.replicas if not self[replica].is_connected})

        failures = {replica: error for replica, future in futures.items() if (error := future.exception())}
        reports = [one for replica, future in futures.items() if replica not in failures and (one := future.result())]
        if not failures:
            return reports
        error = join_errors(failures, is_alone=list(futures) == [0])
        if isinstance(error, Error) and reports:
            error.report = combine(reports)
        raise error
