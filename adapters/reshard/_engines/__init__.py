"""What runs inside an engine's rank. It updates the model in place, having learnt its layout from its `load_weights`.

The tracer runs the loader on tensors without memory and plans buffers, which EngineSink receives and ModelUpdate
applies. An EngineWorker joins that sink to a trainer.
"""

from reshard._engines.model import ModelAdapter
from reshard._engines.sink import EngineSink
from reshard._engines.weight_state import WeightState
from reshard._engines.worker import EngineWorker, WorkerConfig

__all__ = ["EngineSink", "EngineWorker", "ModelAdapter", "WeightState", "WorkerConfig"]
