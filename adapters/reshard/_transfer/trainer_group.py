"""The roll call before each update, in which the trainer's ranks come to know the same about the replicas."""

import json
import time
from dataclasses import dataclass
from typing import NamedTuple

from reshard._utils.arguments import MOST_REPLICAS
from reshard._transfer.channel import Line
from reshard._rendezvous.messages import CREW, Card
from reshard._rendezvous.bootstrap import Venue
from reshard._rendezvous.wire import checked, number_of, parse, text_of
from reshard._transfer.callbacks import TrainerRank


@dataclass(frozen=True)
class View:
    """What one trainer rank knows. The lists are of replicas."""

    chosen: list[int]  # By the caller, if it chose.
    expected: list[int]
    connected: list[int]
    waiting: list[int]  # At the address, or in this process.
    dead: dict[int, str]  # Since the last update, each with the reason.
    left: dict[int, str]

    @staticmethod
    def from_json(text: str) -> "View":
        fields = parse(text, dict)
        chosen, expected, connected, waiting = (
            [replica_of(number) for number in checked(fields.get(name), list)]
            for name in ("chosen", "expected", "connected", "waiting")
        )
        dead, left = (
            {replica_of(parse(key, int)): text_of(reason) for key, reason in checked(fields.get(name), dict).items()}
            for name in ("dead", "left")
        )
        return View(chosen, expected, connected, waiting, dead, left)


class Latecomer(NamedTuple):
    name: str
    lag: float  # The longest that another waited for it, in seconds.


def replica_of(value: object) -> int:
    return number_of(value, 0, MOST_REPLICAS - 1)


class Crew(Line):
    """The trainer's ranks among themselves."""

    def __init__(self, venue: Venue, timeout: float, trainer: TrainerRank) -> None:
        super().__init__(venue, timeout)
        self._ranks = {"trainer": [(trainer.rank, trainer.world_size)], "engine": []}
        self._name = f"trainer rank {trainer.rank}"

    def call_roll(self, own: View) -> tuple[list[View], Latecomer]:
        """Every rank's view, and who came last."""
        with self._in_use() as session:
            start = time.perf_counter_ns()
            texts = session.share("beginning an update", json.dumps(vars(own)))
            waited = time.perf_counter_ns() - start
            self._venue.reopen()  # All ranks have come, and none can leave before the next step.
            waits = [number_of(parse(text, int), 0, 1 << 63) for text in session.share("calling the roll", str(waited))]
            views = {text: View.from_json(text) for text in set(texts)}
        last = waits.index(min(waits))
        return [views[text] for text in texts], Latecomer(f"trainer rank {last}", (max(waits) - waits[last]) / 1e9)

    def _card(self) -> Card:
        return Card(CREW, self._ranks, "", {"timeout": self._timeout}, None)
