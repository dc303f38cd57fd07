"""The roll call before each update, in which the trainer's ranks come to know the same about the replicas."""

import json
import time
from dataclasses import dataclass
from typing import NamedTuple

from reshard._rendezvous.bootstrap import Rendezvous
from reshard._rendezvous.messages import TRAINER_GROUP, JoinRequest
from reshard._rendezvous.wire import checked, number_of, parse, text_of
from reshard._transfer.callbacks import TrainerRank
from reshard._transfer.channel import ControlChannel
from reshard._utils.arguments import MOST_REPLICAS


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


class Straggler(NamedTuple):
    name: str
    lag: float  # The longest that another waited for it, in seconds.


def replica_of(value: object) -> int:
    return number_of(value, 0, MOST_REPLICAS - 1)


class TrainerGroup(ControlChannel):
    """The trainer's ranks among themselves."""

    def __init__(self, rendezvous: Rendezvous, timeout: float, trainer: TrainerRank) -> None:
        super().__init__(rendezvous, timeout)
        self._ranks = {"trainer": [(trainer.rank, trainer.world_size)], "engine": []}
        self._name = f"trainer rank {trainer.rank}"

    def sync_membership(self, own: View) -> tuple[list[View], Straggler]:
        """Every rank's view, and who came last."""
        with self._in_use() as session:
            start = time.perf_counter_ns()
            texts = session.share("beginning an update", json.dumps(vars(own)))
            waited = time.perf_counter_ns() - start
            self._rendezvous.reopen()  # All ranks have come, and none can leave before the next step.
            waits = [number_of(parse(text, int), 0, 1 << 63) for text in session.share("calling the roll", str(waited))]
            views = {text: View.from_json(text) for text in set(texts)}
        last = waits.index(min(waits))
        return [views[text] for text in texts], Straggler(f"trainer rank {last}", (max(waits) - waits[last]) / 1e9)

    def _card(self) -> JoinRequest:
        return JoinRequest(TRAINER_GROUP, self._ranks, "", {"timeout": self._timeout}, None)
