"""Takes the replicas through one update, or through connecting. Every trainer rank does the same, in the same order.

Each replica joins on a thread of its own, and usually goes straight on to its update. Those that may fan out or use
NCCL wait until all have joined, and are then sorted by the connection that they will share. A replica's outcome is set
as soon as its own part ends, so a failure holds up no other.
"""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from reshard._errors import Error, PeerError, join_errors
from reshard._rendezvous.messages import LOWEST_GROUP_ID, TRAINER_GROUP
from reshard._report import Report, combine, rank_name
from reshard._transfer.callbacks import SourceCallbacks
from reshard._transfer.commands import JoinFanOut
from reshard._transfer.fanout import FanOutGroup
from reshard._transfer.lease import WeightLease
from reshard._transfer.link import TrainerLink
from reshard._transfer.membership import Participants, ReplicaLinks
from reshard._transfer.negotiate import may_use_nccl
from reshard._utils.deadline import in_background
from reshard._utils.log import log

Links = Sequence[TrainerLink]


class TransferScheduler:
    def __init__(self, links: ReplicaLinks, chosen: Sequence[int] | None, lease: WeightLease | None) -> None:
        """It takes the update's lease over. Without one it only connects."""
        self._links = links
        self._chosen = chosen
        self._lease = lease
        self._participants: Participants
        self._outcomes: dict[int, Future[Any]] = {}  # Each is a report, or None if it only connects.
        self._sources: dict[int, SourceCallbacks] = {}
        for replica, link in links.items() if lease else ():
            for sink in link.sinks if self._is_pending(replica) else ():
                sink.result_slot.post(self.outcome_of(replica))

    def outcome_of(self, replica: int) -> Future[Report]:
        """Any thread may call it, at any time."""
        return self._outcomes.setdefault(replica, Future())

    def run(self) -> Report | None:
        """Returns the update's report, or raises for the replicas that failed, once all have ended."""
        with ExitStack() as stack:
            try:
                stack.enter_context(self._links.sending_heartbeats(self._is_pending))
                self._participants = participants = self._links.sync_membership(self._chosen)
            except BaseException as error:
                self.abandon(error)
                raise
            outcomes = {replica: self.outcome_of(replica) for replica in [*participants.replicas, *participants.lost]}
            for replica, reason in participants.lost.items():
                outcomes[replica].set_exception(PeerError(reason))
            self._run_all([self._links[replica] for replica in participants.replicas])
            self._links.forget_disconnected(participants.replicas)
        failures = {replica: failure for replica, future in outcomes.items() if (failure := future.exception())}
        reports = [one for replica, future in outcomes.items() if replica not in failures and (one := future.result())]
        report = combine(reports) if reports else None
        if not failures:
            return report
        joined = join_errors(failures, is_alone=list(outcomes) == [0])
        if isinstance(joined, Error):
            joined.report = report
        raise joined

    def abandon(self, error: BaseException) -> None:
        """Fails an update that has not begun."""
        for future in self._outcomes.copy().values():
            future.set_exception(error)
        if self._lease:
            _release(self._lease)

    def _run_all(self, links: Links) -> None:
        """Raises only the likes of Ctrl-C, once every replica has been stopped."""
        try:
            if self._lease:
                # A replica in fan-out may need the weights a second time, so it holds them until it has committed.
                self._sources = {link.replica: SourceCallbacks(self._lease) for link in links}
                _release(self._lease)
            if self._links.is_interrupted:
                self._links.interrupt()  # For the links that are new.
            self._side_by_side([[link] for link in links], lambda one: self._join(*one))
            self._run_connections(_by_connection(self._unfinished(links)))
        except BaseException as error:
            for link in self._unfinished(links):
                self._finish(link, error)
            self._links.close()
            raise

    def _join(self, link: TrainerLink) -> None:
        with self._finishing_on_failure(link):
            link.join()
            if self._lease is None and link.was_planned:
                self._finish(link, None)
            elif not (link.layouts.options.fan_out or _uses_nccl([link])):
                self._run_alone(link)

    def _run_connections(self, connections: Sequence[Links]) -> None:
        """NCCL communicators that run at the same time on one GPU can deadlock, so their connections go last, in turn.

        The others would do no harm by copying, but freeing GPU memory waits for every kernel, and holds up launches.
        """
        in_turn = [links for links in connections if _uses_nccl(links)]
        self._side_by_side([links for links in connections if links not in in_turn], self._run_connection)
        for links in in_turn:
            self._run_connection(links)

    def _run_connection(self, links: Links) -> None:
        if len(links) == 1:
            self._run_alone(*links)
            return
        try:
            report = self._run_fan_out(links)
        except Error as error:
            self._retry_fan_out(links, error)
        else:
            for link in links:
                self._finish(link, report)

    def _run_alone(self, link: TrainerLink) -> None:
        with self._finishing_on_failure(link):
            link.connect_alone()
            lease = self._lease
            self._finish(link, link.update_alone(lease.version, self._sources[link.replica]) if lease else None)

    def _run_fan_out(self, links: Links) -> Report | None:
        def check_links() -> None:
            for link in links:
                link.check()

        if not (fan_out := _fan_out_of(links)):
            with ExitStack() as stack:
                for link in links:
                    stack.enter_context(link.delays.connecting())
                fan_out = self._new_fan_out(links)
                fan_out.connect(check_links)
            for link in links:
                link.was_planned = True
        if not (lease := self._lease):
            return None
        for link in links:
            link.announce_update(lease.version)
        source = SourceCallbacks(lease)
        try:
            return fan_out.update(lease.version, source, check_links)
        finally:
            source.release()

    def _new_fan_out(self, links: Links) -> FanOutGroup:
        # No id is used twice, since a rank that froze while it joined an earlier group may still be waiting there.
        replicas = [link.replica for link in links]
        digest = hashlib.sha256(f"{self._participants.nonce} {replicas}".encode()).hexdigest()
        command = JoinFanOut(LOWEST_GROUP_ID + int(digest, 16) % (TRAINER_GROUP - LOWEST_GROUP_ID), replicas)
        layouts = min((link.layouts for link in links), key=lambda one: one.options.timeout)
        fan_out = FanOutGroup(self._links.rendezvous, layouts, command, _uses_nccl(links))
        for link in links:
            link.join_fan_out(fan_out)
        return fan_out

    def _retry_fan_out(self, links: Links, error: Error) -> None:
        """The error may blame a replica that only passed a fault on, so each one's own link is asked."""
        self._side_by_side([[link] for link in links], lambda one: self._check_health(*one))
        if len(healthy := self._unfinished(links)) < len(links):
            self._run_connections([healthy] if healthy else [])
            return
        if self._links.trainer.rank == 0:
            log.warning(
                "fan-out to the replicas %s failed, so each is sent this update alone: %s (target ranks are numbered "
                "through those replicas)",
                [link.replica for link in links],
                str(error),
            )
        self._run_connections([[link] for link in links])

    def _check_health(self, link: TrainerLink) -> None:
        with self._finishing_on_failure(link):
            link.check_health(self._lease.addresses if self._lease else lambda: None)

    def _finish(self, link: TrainerLink, outcome: Report | BaseException | None) -> None:
        try:
            if source := self._sources.get(link.replica):
                _release(source)
        finally:
            future = self._outcomes[link.replica]
            if isinstance(outcome, BaseException):
                future.set_exception(outcome)
            else:
                future.set_result(outcome and self._with_straggler(link.delays.added_to(outcome)))

    def _with_straggler(self, report: Report) -> Report:
        """The wait for a late trainer rank comes before the update, which therefore does not see it."""
        rank, lag = self._participants.straggler
        if lag <= report.lag:
            return report
        return replace(report, slowest=rank_name(rank, -1), slowest_rank=rank, slowest_replica=-1, lag=lag)

    def _is_pending(self, replica: int) -> bool:
        has_ended = replica in self._outcomes and self._outcomes[replica].done()
        return not has_ended and (self._chosen is None or replica in self._chosen)

    def _unfinished(self, links: Links) -> Links:
        return [link for link in links if not self._outcomes[link.replica].done()]

    @contextmanager
    def _finishing_on_failure(self, link: TrainerLink) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._finish(link, error)

    def _side_by_side(self, connections: Sequence[Links], action: Callable[[Links], None]) -> None:
        # A sink in this process is best called on the thread that made it.
        ordered = sorted(connections, key=lambda links: not links[0].sinks)
        started: list[Future[None]] = []
        try:
            started.extend(in_background(partial(action, links), daemon=False) for links in ordered[1:])
            for links in ordered[:1]:
                action(links)
            for future in started:
                future.result()
        except BaseException:
            self._links.interrupt()
            wait(started)
            raise


def _release(holder: WeightLease | SourceCallbacks) -> None:
    try:
        holder.release()
    except Exception:
        log.exception("the source failed to release its weights")


def _by_connection(links: Links) -> list[Links]:
    connections: dict[object, list[TrainerLink]] = {}
    for link in links:
        connections.setdefault(link.layouts.fan_out_key or link, []).append(link)
    return list(connections.values())


def _fan_out_of(links: Links) -> FanOutGroup | None:
    """Returns that of their last update, if it will do."""
    fan_out = links[0].fan_out
    is_theirs = fan_out and len(fan_out.replicas) == len(links) and all(link.fan_out is fan_out for link in links)
    return fan_out if fan_out and is_theirs and fan_out.is_connected else None


def _uses_nccl(links: Links) -> bool:
    return may_use_nccl([link.layouts for link in links])
