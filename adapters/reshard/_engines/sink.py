from collections.abc import Mapping, Sequence

import torch

from reshard._endpoints import Aftermath, Group, Sink
from reshard._engines.derived import Derived
from reshard._engines.model import ModelAdapter
from reshard._engines.repack_tracker import RepackTracker
from reshard._engines.tracer.fp8 import as_quantised
from reshard._engines.tracer.plan import Plan, make_plan
from reshard._engines.tracer.trace import trace
from reshard._engines.tracer.weights import Snapshots, layers_of
from reshard._engines.update import ModelUpdate
from reshard._engines.weight_state import WeightState, sleeps
from reshard._errors import InputError
from reshard._layout import Buffer, Offer
from reshard._utils.cuda import gpu_at


class EngineSink(Sink):
    """One rank of an engine, whose layout is learnt from its own loader when connecting.

    At level 3 it gets only its shards, but for the tensors in `fallbacks`. At level 2 all go whole through the loader.
    With `check`, or on a release of the engine that we do not know, the first update of each connection fails unless
    the loader puts real tensors where the trace says.
    """

    def __init__(self, engine: ModelAdapter, *, level: int = 3, check: bool = False) -> None:
        if level not in (2, 3):
            raise InputError(f"the level is 2 (whole tensors) or 3 (shard to shard), not {level!r}")
        self._engine, self._level = engine, level
        self._check = level == 3 and (check or not engine.is_known_release())
        self._plan = Plan()
        self._before: Snapshots | None = None
        self._parameters: set[str] = set()  # When connecting.
        self._memory: list[torch.Tensor] = []
        self._update: ModelUpdate | None = None
        self._weight_state = WeightState.of(engine.model, engine.is_loaded())
        self._repacks = RepackTracker()
        self._derived = Derived(engine.model, [], None)

    @property
    def fallbacks(self) -> Mapping[str, str]:
        """The tensors that go through the loader although the level is 3, each with the reason."""
        return self._plan.fallbacks

    def describe(self, offer: Offer) -> Sequence[Buffer]:
        self._require_awake()
        layers = layers_of(self._engine)
        offer = as_quantised(self._engine, layers, offer)
        traced = trace(self._engine, layers, offer)
        self._plan = make_plan(self._engine, layers, offer, traced, self._level, self._check)
        self._before, self._repacks = None, RepackTracker()
        self._parameters = set(self._parameter_names())
        self._derived = Derived(self._engine.model, layers, self._plan.loaded if self._level == 3 else None)
        return self._plan.buffers

    def begin(self, version: int) -> Sequence[torch.Tensor]:
        self._require_awake()
        if self._before is None or not self._before.model.is_current():
            self._memory = self._find_memory()
            self._before = Snapshots(self._engine.model, self._plan.layers)
        self._update = ModelUpdate(self._engine, self._plan, self._before, self._repacks, self._derived)
        return self._memory

    # Inference mode, as an engine may have made its tensors in it.
    @torch.inference_mode()
    def take(self, group: Group) -> None:
        assert self._update is not None
        self._update.take(group)

    @torch.inference_mode()
    def commit(self, version: int) -> None:
        assert self._update is not None
        self._update.commit()
        self._update = None
        self._derived.note_update()
        self._weight_state.note_update(self._engine.model)

    def abort(self, aftermath: Aftermath) -> None:
        if self._update is not None:
            self._update.abandon()
        self._update = None
        self._weight_state.is_torn |= aftermath == "incomplete"

    def has_weights(self) -> bool:
        return self._weight_state.has_weights(self._engine.model)

    def note_loss(self) -> None:
        self._weight_state.note_loss()

    def weights(self) -> Sequence[torch.Tensor | None]:
        self._require_awake()
        pairs = zip(self._plan.direct, self._find_memory(), strict=True)
        kept = {weight.name: memory for weight, memory in pairs if self._repacks.is_kept(weight)}
        return [kept.get(buffer.name) for buffer in self._plan.buffers]

    def _require_awake(self) -> None:
        if sleeps(self._engine.model):
            raise InputError("the engine is asleep, and its weights have no GPU memory; wake them first")

    def _find_memory(self) -> list[torch.Tensor]:
        modules = set(self._engine.model.modules())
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
        return [name for name, _ in self._engine.model.named_parameters(remove_duplicate=False)]

    def checks_layout(self) -> bool:
        return self._check

    def audit_derived(self) -> Mapping[str, int]:
        sizes = self._derived.audit()
        # A tensor that goes whole has been read if every weight that it reaches has.
        return sizes | dict.fromkeys(self._plan.wholes if self._level == 3 else (), 0)

    def fallback_reasons(self) -> Mapping[str, str]:
        return self.fallbacks

    def loader_reads(self) -> Mapping[str, bool]:
        return self._plan.reads

    def needs_power_of_two_scales(self) -> bool:
        return self._engine.wants_power_of_two_scales()

    def gpu_index(self) -> int | None:
        return gpu_at(self._engine.device())

    def config_json(self) -> str | None:
        return self._engine.config()
