"""The trainer's side of updating inference engines, whichever they are.

A Replica is one engine as the rank that drives it sees it. The ReplicaSet shares them out among the trainer's ranks,
and a Coordinator takes them through one update, which a replica that fails drops out of. The Updater adds a Sender.
"""

from reshard._control.coordinator import Coordinator, ReplicaSet
from reshard._control.replica import INCOMPLETE, Replica
from reshard._control.report import EngineReport
from reshard._control.updater import Updater

__all__ = ["INCOMPLETE", "Coordinator", "EngineReport", "Replica", "ReplicaSet", "Updater"]
