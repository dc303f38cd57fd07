"""verl's training worker for the policy."""

from functools import partial
from typing import Any

from verl.utils import tensordict_utils
from verl.workers.engine_workers import TrainingWorker

from reshard.verl._actor import Actor, Weights


class ActorWorker(TrainingWorker):  # type: ignore[misc, unused-ignore]
    """verl passes on only what `get_per_tensor_param` returns, so that is made to lead to the shards."""

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        actor = self._actor = Actor.current = Actor(self.engine)
        export = self.engine.get_per_tensor_param

        def get_per_tensor_param(*args: Any, **kwargs: Any) -> tuple[Weights, None]:
            return Weights(actor, partial(export, *args, **kwargs)), None

        if not actor.serves_adapters:
            self.engine.get_per_tensor_param = get_per_tensor_param

    def train_mini_batch(self, data: Any) -> Any:
        """verl takes no metrics from a colocated update, so they go with those of the next training step."""
        output = super().train_mini_batch(data)
        metrics, self._actor.metrics = self._actor.metrics, {}
        if output is not None:
            tensordict_utils.get(output, "metrics").update({name: [value] for name, value in metrics.items()})
        return output
