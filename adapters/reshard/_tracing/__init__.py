"""Updates an inference engine's model in place, having learnt its layout from its own `load_weights`.

_trace runs the loader on stand-ins under a _recorder, _plan turns what it saw into buffers, and _update applies them.
"""

from reshard._tracing._engine import Engine
from reshard._tracing._report import EngineReport
from reshard._tracing._sink import EngineSink

__all__ = ["Engine", "EngineReport", "EngineSink"]
