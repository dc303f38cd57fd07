"""The roll call before each update, in which the trainer's ranks come to know the same about the replicas."""

import json
from dataclasses import dataclass

from reshard._arguments import MOST_REPLICAS
from reshard._line import Line
from reshard._meeting.cards import CREW, Card
from reshard._meeting.venue import Venue
from reshard._meeting.wire import checked, number_of, parse, text_of
from reshard._ports import TrainerRank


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


def replica_of(value: object) -> int:
    return number_of(value, 0, MOST_REPLICAS - 1)


class Crew(Line):
    """The trainer's ranks among themselves."""

    def __init__(self, venue: Venue, timeout: float, trainer: TrainerRank) -> None:
        super().__init__(venue, timeout)
        self._ranks = {"trainer": [(trainer.rank, trainer.world_size)], "engine": []}
        self._name = f"trainer rank {trainer.rank}"

    def call_roll(self, own: View) -> list[View]:
        """Every rank's view."""
        with self._in_use() as session:
            texts = session.gather("beginning an update", lambda: json.dumps(vars(own)))
            views = {text: View.from_json(text) for text in set(texts)}
            return [views[text] for text in texts]

    def _card(self) -> Card:
        return Card(CREW, self._ranks, "", {"timeout": self._timeout}, None)
