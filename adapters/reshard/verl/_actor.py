"""The trainer's side: verl's training engine, and how to read it."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from verl.utils.device import get_device_id, get_device_name, get_torch_device

from reshard import InputError, Options, TensorInfo
from reshard._control.store_group import all_gather_or_raise
from reshard._trainers import source_for
from reshard._utils.cuda import why_unusable
from reshard.verl._exported import ExportedSource

Named = tuple[str, torch.Tensor]
Export = Callable[[], tuple[Iterator[Named], Any]]


class Actor:
    """One rank of the policy that is trained."""

    current: ClassVar["Actor | None"] = None  # verl tells a checkpoint engine nothing of the worker that owns it.

    def __init__(self, engine: Any) -> None:
        self._engine = engine
        model = engine.model_config
        self.hf_config, self.model_path = model.hf_config, model.local_path
        has_lora = bool(model.lora_rank > 0 or model.lora.get("rank", 0) > 0)
        self.serves_adapters = has_lora and not model.lora.get("merge", False)
        self.metrics: dict[str, float] = {}  # Of the last colocated update, until verl has been given them.
        self._exported = ExportedSource(
            dist.get_rank(), dist.get_world_size(), tied_head=getattr(model.hf_config, "tie_word_embeddings", False)
        )

    @cached_property
    def why_exported(self) -> str | None:
        """Collective, the first time."""
        return next(filter(None, all_gather_or_raise(lambda: _why_exported(self._engine), Options.timeout)), None)

    @property
    def source(self) -> Any:
        """What a Sender reads."""
        return self._exported if self.why_exported else self._engine.module

    def prepare_to_send(self, exported: Iterator[Named]) -> None:
        """Collective, before each `send`."""
        if self.why_exported:
            self._exported.refill(exported)
        if get_device_name() != "cuda":  # verl does not wait for its copies to the host. On a GPU, the update does.
            get_torch_device().synchronize()


def _why_exported(engine: Any) -> str | None:
    settings, device = engine.engine_config, get_device_name()
    if device not in ("cpu", "cuda"):
        return f"reshard has no kernels for the device {device}"
    if device == "cuda" and (why := why_unusable(get_device_id())):
        return why
    if settings.strategy not in ("fsdp", "fsdp2", "megatron"):
        return f"the strategy is {settings.strategy}"
    if getattr(settings.qat, "enable", False):
        return "quantization-aware training sends quantized weights"
    if settings.strategy == "megatron" and settings.use_megatron_fsdp:
        return "the model is sharded by Megatron-FSDP"
    if settings.strategy == "megatron" and engine.peft_cls is not None:
        return "only Megatron-Bridge merges its LoRA"
    try:
        source = source_for(engine.module, engine.model_config.hf_config, "merged")
        source.describe()
    except InputError as error:
        return f"its shards cannot be read in place: {error}"
    return next((f"{name} is no view of the checkpoint's tensors" for name in sorted(source.without_hub_form())), None)


class Weights(Iterator[Named]):
    """In the place of verl's generator of whole tensors. Unless it is iterated, nothing is loaded or gathered."""

    def __init__(self, actor: Actor, export: Export) -> None:
        self.actor = actor
        self._export = export
        self._tensors: Iterator[Named] | None = None

    def __next__(self) -> Named:
        if self._tensors is None:
            self._tensors = iter(self._export()[0])
        return next(self._tensors)

    def describe(self) -> dict[str, TensorInfo]:
        """Collective. It runs verl's exporter once more, and keeps no tensor."""
        return {name: TensorInfo(tuple(tensor.shape), tensor.dtype) for name, tensor in self._export()[0]}
