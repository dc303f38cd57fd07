"""What runs inside an engine's rank, and updates its model in place.

    WorkerRequest -> EngineWorker -> Receiver -> TracedSink -> ModelUpdate -> ModelAdapter -> the engine's model
    WorkerReply   <-      ^-- WeightTracker <------'   '-- tracer

The EngineWorker takes each step that the trainer asks for. When it connects, the `tracer` learns the rank's layout from
the model's own `load_weights`, and the TracedSink offers that layout to the Receiver. In an update, shards land in the
parameters, and a ModelUpdate loads what has to go whole and runs the engine's post-processing. The WeightTracker knows
whether the weights are whole.

To add an engine, subclass ModelAdapter, and pass its requests to an EngineWorker from a hook that the engine calls.
"""

from reshard._engines.model import ModelAdapter
from reshard._engines.protocol import WorkerConfig, WorkerReply, WorkerRequest
from reshard._engines.sink import TracedSink
from reshard._engines.weight_state import WeightState
from reshard._engines.worker import EngineWorker

__all__ = ["EngineWorker", "ModelAdapter", "TracedSink", "WeightState", "WorkerConfig", "WorkerReply", "WorkerRequest"]
