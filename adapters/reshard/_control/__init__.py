"""What drives inference engines from the trainer's side, whichever they are.

The Coordinator takes engines through an update. It reaches each by an EngineClient, and a Transfer moves the weights.
"""

from reshard._control.client import EngineClient, EngineStatus
from reshard._control.coordinator import Candidate, Coordinator
from reshard._control.replica import Replica
from reshard._control.sender_transfer import SenderTransfer
from reshard._control.transfer import Transfer
from reshard._control.updater import Updater

__all__ = [
    "Candidate",
    "Coordinator",
    "EngineClient",
    "EngineStatus",
    "Replica",
    "SenderTransfer",
    "Transfer",
    "Updater",
]
