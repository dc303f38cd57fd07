"""Updates an inference engine's model in place, having learnt its layout from its own `load_weights`.

_trace runs the loader on stand-ins under a _recorder, _plan turns what it saw into buffers, and _update applies them.
_check runs the loader on real tensors, to see that the plan is right. A _station joins the resulting sink to a trainer.
"""

from reshard._engines.model import Engine
from reshard._engines.weight_state import Holding
from reshard._engines.sink import EngineSink
from reshard._engines.worker import Settings, Station

__all__ = ["Engine", "EngineSink", "Holding", "Settings", "Station"]
