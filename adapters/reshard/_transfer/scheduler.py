"""Takes some replicas through one update, or through connecting. Every trainer rank does the same, in the same order.

A party is the replicas that share a connection: without fan-out, always just one.
"""

import hashlib
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from reshard._errors import Error
from reshard._rendezvous.bootstrap import Rendezvous
from reshard._rendezvous.messages import LOWEST_GROUP_ID, TRAINER_GROUP
from reshard._report import Report
from reshard._transfer.callbacks import SourceCallbacks, WeightLease
from reshard._transfer.commands import JoinFanOut
from reshard._transfer.connection import in_own_ranks
from reshard._transfer.fanout import FanOutGroup
from reshard._transfer.link import TrainerLink
from reshard._transfer.negotiate import may_use_nccl
from reshard._transfer.trainer_group import Straggler
from reshard._utils.deadline import in_background

Party = Sequence[TrainerLink]
Outcomes = Mapping[int, Future[Report | None]]

_log = logging.getLogger("reshard")


class UpdateRequest(NamedTuple):
    version: int
    lease: WeightLease
    straggler: Straggler  # To the roll call.


class TransferScheduler:
    def __init__(
        self, rendezvous: Rendezvous, links: Party, cargo: UpdateRequest | None, interrupt: Callable[[], None]
    ) -> None:
        """Without `cargo` it only connects."""
        self.replicas = [link.replica for link in links]
        self._rendezvous = rendezvous
        self._links = links
        self._cargo = cargo
        self._outcomes: Outcomes = {}
        self._interrupt = interrupt
        # A replica in a convoy may need the weights a second time, so it holds them until it has committed.
        self._sources: Mapping[int, SourceCallbacks] = {
            link.replica: SourceCallbacks(cargo.lease) for link in links if cargo
        }

    def run(self, outcomes: Outcomes) -> None:
        """Sets each replica's outcome as soon as its part ends. Raises only the likes of Ctrl-C, when all have."""
        self._outcomes = outcomes
        try:
            self._side_by_side([[link] for link in self._links], lambda party: self._begin(*party))
            self._serve_all(parties_of(self._unfinished(self._links)))
        except BaseException as error:
            for link in self._unfinished(self._links):
                self._finish(link, error)
            raise

    def _begin(self, link: TrainerLink) -> None:
        with self._answering_for(link):
            link.meet()
            if self._cargo is None and link.was_planned:
                self._finish(link, None)
            elif not (link.ends.options.fan_out or uses_nccl([link])):
                self._serve([link])

    def _serve_all(self, parties: Sequence[Party]) -> None:
        """NCCL communicators that run at the same time on one GPU can deadlock, so those parties go last, in turn.

        The others would do no harm by copying, but freeing GPU memory waits for every kernel, and holds up launches.
        """
        in_turn = [party for party in parties if uses_nccl(party)]
        self._side_by_side([party for party in parties if party not in in_turn], self._serve)
        for party in in_turn:
            self._serve(party)

    def _serve(self, party: Party) -> None:
        if len(party) == 1:
            with self._answering_for(link := party[0]):
                link.plan()
                cargo = self._cargo
                self._finish(link, link.send(cargo.version, self._sources[link.replica]) if cargo else None)
            return
        try:
            report = self._travel(party)
        except Error as error:
            self._regroup(party, error)
        else:
            for link in party:
                self._finish(link, report)

    def _travel(self, party: Party) -> Report | None:
        def watch() -> None:
            for link in party:
                link.check()

        if not (convoy := convoy_of(party)):
            with ExitStack() as stack:
                for link in party:
                    stack.enter_context(link.delays.connecting())
                convoy = self._board(party)
                convoy.connect(watch)
            for link in party:
                link.was_planned = True
        if not (cargo := self._cargo):
            return None
        for link in party:
            link.announce(cargo.version)
        source = SourceCallbacks(cargo.lease)
        try:
            return convoy.update(cargo.version, source, watch)
        finally:
            source.release()

    def _board(self, party: Party) -> FanOutGroup:
        # A rank that froze in an earlier convoy's room may still be there. Those that shared a convoy have one ticket.
        tickets = hashlib.sha256(" ".join(f"{link.replica}:{link.ticket}" for link in party).encode()).hexdigest()
        order = JoinFanOut(
            LOWEST_GROUP_ID + int(tickets, 16) % (TRAINER_GROUP - LOWEST_GROUP_ID), [link.replica for link in party]
        )
        ends = min((link.ends for link in party), key=lambda ends: ends.options.timeout)
        convoy = FanOutGroup(self._rendezvous, ends, order.room, order.replicas, uses_nccl(party))
        for link in party:
            link.board(convoy, order)
        return convoy

    def _regroup(self, party: Party, error: Error) -> None:
        """A convoy's error may blame a replica that only passed a fault on. Each one's own link tells the truth."""
        replicas, ends = [link.replica for link in party], party[0].ends
        self._side_by_side([[link] for link in party], lambda one: self._debrief(*one))
        if len(rest := self._unfinished(party)) < len(party):
            self._serve_all([rest] if rest else [])
            return
        if ends.trainer and ends.trainer.rank == 0:
            cause = in_own_ranks(str(error), replicas, ends.engine_processes)
            _log.warning("fan-out to the replicas %s failed, so each is sent this update alone: %s", replicas, cause)
        self._serve_all([[link] for link in party])

    def _debrief(self, link: TrainerLink) -> None:
        with self._answering_for(link):
            link.debrief(self._cargo.lease.addresses if self._cargo else lambda: None)

    def _finish(self, link: TrainerLink, outcome: Report | BaseException | None) -> None:
        try:
            if source := self._sources.get(link.replica):
                source.release()
        except Exception:
            _log.exception("the source failed to release its weights")
        finally:
            future = self._outcomes[link.replica]
            if isinstance(outcome, BaseException):
                future.set_exception(outcome)
            elif outcome and self._cargo:
                future.set_result(with_straggler(link.delays.added_to(outcome), self._cargo.straggler))
            else:
                future.set_result(None)

    def _unfinished(self, links: Party) -> Party:
        return [link for link in links if not self._outcomes[link.replica].done()]

    @contextmanager
    def _answering_for(self, link: TrainerLink) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._finish(link, error)

    def _side_by_side(self, parties: Sequence[Party], action: Callable[[Party], None]) -> None:
        # A sink in this process is best called on the thread that made it.
        ordered = sorted(parties, key=lambda party: not party[0].sinks)
        started: list[Future[None]] = []
        try:
            started.extend(in_background(partial(action, party), daemon=False) for party in ordered[1:])
            for party in ordered[:1]:
                action(party)
            for future in started:
                future.result()
        except BaseException:
            self._interrupt()
            wait(started)
            raise


def parties_of(links: Party) -> list[Party]:
    parties: dict[object, list[TrainerLink]] = {}
    for link in links:
        parties.setdefault(link.ends.kind or link, []).append(link)
    return list(parties.values())


def convoy_of(party: Party) -> FanOutGroup | None:
    """That of its last update, if that will do."""
    convoy = party[0].convoy
    is_theirs = convoy and len(convoy.replicas) == len(party) and all(link.convoy is convoy for link in party)
    return convoy if convoy and is_theirs and convoy.is_connected else None


def uses_nccl(party: Party) -> bool:
    return may_use_nccl([link.ends for link in party])


def with_straggler(report: Report, late: Straggler) -> Report:
    """The roll call has taken up the wait for a late trainer rank, so the update itself does not see it."""
    return replace(report, slowest=late.name, lag=late.lag) if late.lag > report.lag else report
