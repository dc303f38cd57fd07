from collections.abc import Mapping, Sequence, Set

import torch

from reshard import Aftermath, Buffer, Group, InputError, Offer, Sink
from reshard._engines.audit import DerivedTensors, RepackTracker
from reshard._engines.model import ModelAdapter
from reshard._engines.tracer.fp8 import as_quantised
from reshard._engines.tracer.plan import LoadPlan, Planner
from reshard._engines.tracer.scope import scope_of
from reshard._engines.tracer.trace import trace
from reshard._engines.tracer.weights import layers_of
from reshard._engines.update import ModelUpdate, Snapshots
from reshard._engines.weight_state import WeightState, WeightTracker, is_unmapped
from reshard._report import EVERY_TENSOR
from reshard._utils.cuda import gpu_at


class ModelSink(Sink):
    """The base of the sinks that write an engine's model. It keeps the model's WeightTracker up to date."""

    def __init__(self, adapter: ModelAdapter) -> None:
        self._adapter = adapter
        self._tracker = WeightTracker.of(adapter.model, adapter.is_loaded())

    def begin(self, version: int) -> Sequence[torch.Tensor]:
        self._require_awake()
        self._adapter.check_writable()
        return ()

    def commit(self, version: int) -> None:
        self._tracker.note_commit(self._adapter.model)

    def abort(self, aftermath: Aftermath) -> None:
        if aftermath == "incomplete":
            self._tracker.note_partial_write()

    def has_weights(self) -> bool:
        return self._tracker.state(self._adapter.model) is WeightState.VALID

    def gpu_index(self) -> int | None:
        return gpu_at(self._adapter.device())

    def config_json(self) -> str | None:
        return self._adapter.config_json()

    def _require_awake(self) -> None:
        if is_unmapped(self._adapter.model):
            raise InputError("the engine is asleep, and its weights have no GPU memory; wake them first")


class TracedSink(ModelSink):
    """One rank of an engine, whose layout is learnt from its own loader when connecting.

    At level 3 it gets only its shards, but for those in `fallback_reasons`. At level 2 all go whole through the loader.
    With `check`, or on a release of the engine that we do not know, the first update of each connection fails unless
    the loader puts real tensors where the trace says.
    """

    def __init__(self, adapter: ModelAdapter, *, level: int = 3, check: bool = False) -> None:
        if level not in (2, 3):
            raise InputError(f"the level is 2 (whole tensors) or 3 (sharded), not {level!r}")
        super().__init__(adapter)
        self._no_shards_reason = adapter.no_shards_reason()
        self._level = 2 if self._no_shards_reason else level
        self._check = self._level == 3 and (check or not adapter.is_known_release())
        self._plan = LoadPlan()
        self._before: Snapshots | None = None
        self._parameters: set[str] = set()  # When connecting.
        self._memory: list[torch.Tensor] = []
        self._update: ModelUpdate | None = None
        self._repacks = RepackTracker()
        self._derived = DerivedTensors(adapter.model, [], None)

    def describe(self, offer: Offer) -> Sequence[Buffer]:
        self._require_awake()
        layers = layers_of(self._adapter)
        scope = scope_of(self._adapter, layers, offer)
        offer = as_quantised(self._adapter, layers, offer, scope)
        traced = trace(self._adapter, layers, offer, scope)
        self._plan = Planner(self._adapter, layers, offer, traced, self._level, self._check).plan
        self._before, self._repacks = None, RepackTracker()
        self._parameters = set(self._parameter_names())
        self._derived = DerivedTensors(self._adapter.model, layers, self._plan.loaded if self._level == 3 else None)
        return self._plan.buffers

    def begin(self, version: int) -> Sequence[torch.Tensor]:
        super().begin(version)
        if self._before is None or not self._before.model.is_current():
            self._memory = self._find_memory()
            self._before = Snapshots(self._adapter.model, self._plan.layers)
        self._update = ModelUpdate(self._adapter, self._plan, self._before, self._repacks, self._derived)
        return self._memory

    def take(self, group: Group) -> None:
        assert self._update is not None
        # Inference mode, as an engine may have made its tensors in it.
        with torch.no_grad() if self._adapter.loads_on_threads else torch.inference_mode():
            self._update.take(group)

    @torch.inference_mode()
    def commit(self, version: int) -> None:
        assert self._update is not None
        self._update.commit()
        self._update = None
        self._derived.note_update()
        super().commit(version)

    def abort(self, aftermath: Aftermath) -> None:
        super().abort(aftermath)
        if self._update is not None:
            self._update.abandon()
        self._update = None

    def weights(self) -> Sequence[torch.Tensor | None]:
        self._require_awake()
        pairs = zip(self._plan.direct, self._find_memory(), strict=True)
        kept = {weight.name: memory for weight, memory in pairs if self._repacks.is_unchanged(weight)}
        return [kept.get(buffer.name) for buffer in self._plan.buffers]

    def checks_layout(self) -> bool:
        return self._check

    def audit_derived(self) -> Mapping[str, int]:
        sizes = self._derived.audit()
        # A tensor that goes whole has been read if every weight that it reaches has.
        return sizes | dict.fromkeys(self._plan.wholes if self._level == 3 else (), 0)

    def fallback_reasons(self) -> Mapping[str, str]:
        return {EVERY_TENSOR: self._no_shards_reason} if self._no_shards_reason else self._plan.fallbacks

    def left_unchanged(self) -> Set[str]:
        return self._plan.left

    def loader_reads(self) -> Mapping[str, bool]:
        return self._plan.reads

    def needs_power_of_two_scales(self) -> bool:
        return self._adapter.needs_power_of_two_scales()

    def _find_memory(self) -> list[torch.Tensor]:
        modules = set(self._adapter.model.modules())
        for layer in self._plan.layers:
            for weight in layer.weights:
                if weight.live is not None and not weight.is_in_model(modules):
                    raise InputError(f"the engine has replaced {weight.name} since connecting; connect anew")
        if added := [name for name in self._parameter_names() if name not in self._parameters]:
            raise InputError(f"the engine has added {added[0]} since connecting; connect anew")
        memory = []
        for weight in self._plan.direct:
            if (data := weight.memory) is None:
                raise InputError(f"the engine has changed the layout of {weight.name} since connecting; connect anew")
            memory.append(data)
        return memory

    def _parameter_names(self) -> list[str]:
        return [name for name, _ in self._adapter.model.named_parameters(remove_duplicate=False)]
