"""The trainer's side: verl's training engine, and the one Sender that reads it."""

import os
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from verl.utils import tensordict_utils
from verl.utils.device import get_device_name, get_torch_device
from verl.workers.engine_workers import TrainingWorker

from reshard import InputError, Options, Sender, TensorInfo
from reshard._config import config_text
from reshard._meeting.address import Address
from reshard._torch.lora import MergingSource
from reshard.verl._exported import ExportedSource

Named = tuple[str, torch.Tensor]
Export = Callable[[], tuple[Iterator[Named], Any]]


class Actor:
    """One rank of the policy that is trained."""

    current: ClassVar["Actor | None"] = None  # verl tells a checkpoint engine nothing of the worker that owns it.

    def __init__(self, engine: Any) -> None:
        self._engine = engine
        model = engine.model_config
        self._has_lora = bool(model.lora_rank > 0 or model.lora.get("rank", 0) > 0)
        self.serves_adapters = self._has_lora and not model.lora.get("merge", False)
        self.metrics: dict[str, float] = {}  # Of the last colocated update, until verl has been given them.
        self._exported = ExportedSource(
            dist.get_rank(), dist.get_world_size(), tied_head=getattr(model.hf_config, "tie_word_embeddings", False)
        )

    @cached_property
    def why_exported(self) -> str | None:
        return _obstacle_to_shards(self._engine) or (_obstacle_to_merging(self._engine) if self._has_lora else None)

    def sender(self, replicas: int, options: Options) -> Sender:
        """Collective. Rank 0 listens on a free port."""
        address = str(Address(os.environ["MASTER_ADDR"].strip("[]"), 0))
        model = self._exported if self.why_exported else self._engine.module
        return Sender(model, address, replicas=replicas, config=self._engine.model_config.hf_config, options=options)

    def settle(self, exported: Iterator[Named]) -> None:
        """Collective, before each `send`."""
        if self.why_exported:
            self._exported.refill(exported)
        if get_device_name() != "cuda":  # verl does not wait for its copies to the host. On a GPU, the update does.
            get_torch_device().synchronize()


def _obstacle_to_shards(engine: Any) -> str | None:
    settings = engine.engine_config
    if settings.strategy not in ("fsdp", "fsdp2", "megatron"):
        return f"the strategy is {settings.strategy}"
    if getattr(settings.qat, "enable", False):
        return "quantization-aware training sends quantized weights"
    if settings.strategy == "megatron":
        from reshard._megatron import has_family

        config = engine.model_config.hf_config
        if settings.use_megatron_fsdp:
            return "the model is sharded by Megatron-FSDP"
        if not has_family(config_text(config) or ""):
            return f"{config.model_type} is not in reshard's table of Megatron's names"
    return None


def _obstacle_to_merging(engine: Any) -> str | None:
    if engine.engine_config.strategy == "megatron":
        return "Megatron's LoRA must be merged"
    try:
        MergingSource(engine.module).describe()
    except InputError as error:
        return f"its LoRA cannot be merged in shards: {error}"
    return None


class Weights(Iterator[Named]):
    """In the place of verl's generator of whole tensors. Unless it is iterated, nothing is loaded or gathered."""

    def __init__(self, actor: Actor, export: Export) -> None:
        self.actor = actor
        self.why_exported = actor.why_exported
        self._export = export
        self._tensors: Iterator[Named] | None = None

    def __next__(self) -> Named:
        if self._tensors is None:
            self._tensors = iter(self._export()[0])
        return next(self._tensors)

    def survey(self) -> dict[str, TensorInfo]:
        """Collective. It runs verl's exporter once more, and keeps no tensor."""
        return {name: TensorInfo(tuple(tensor.shape), tensor.dtype) for name, tensor in self._export()[0]}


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
