"""The sink for a release of vLLM whose loader cannot be traced. Only vLLM's workers import this."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from reshard import Aftermath, Buffer, Group, Offer
from reshard._engines import ModelAdapter
from reshard._engines.sink import ModelSink
from reshard._engines.tracer.weights import Snapshot, names_of
from reshard._errors import InputError, some_of
from reshard._report import EVERY_TENSOR
from reshard._transfer.whole_tensors import CASTABLE, whole_tensors
from reshard._utils.overflow import check_all_fit
from reshard._utils.sub_models import left_sub_models
from reshard.vllm import _releases
from reshard.vllm._loading import as_at_start, ready_for_repacking


class ReloadSink(ModelSink):
    """Takes every tensor whole, with nothing but vLLM's public functions for reloading.

    vLLM's loader alone judges the tensors, as they come. What they have left out is known only at the end.
    """

    def __init__(self, adapter: ModelAdapter, vllm_config: Any, reason: str) -> None:
        super().__init__(adapter)
        self._model: Any = adapter.model
        self._vllm_config, self._reason = vllm_config, reason
        self._before: Snapshot | None = None  # While vLLM is reloading.
        self._awaited: set[str] = set()

    def describe(self, offer: Offer) -> Sequence[Buffer]:
        if offer.only is not None:
            raise InputError(f"{self._reason}, so an update cannot have `only`")
        held = dict(self._model.named_parameters())
        if left := left_sub_models(held, offer.tensors, self._adapter.config_json()):
            raise InputError(f"{self._reason}, so an update cannot leave out {min(left.values())}")
        is_quantised = getattr(self._vllm_config.model_config.hf_config, "quantization_config", None)
        if is_quantised and all(info.dtype in CASTABLE for info in offer.tensors.values() if len(info.shape) > 1):
            raise InputError(f"{self._reason}, so the trainer's weights cannot be quantised for it")
        return whole_tensors(offer)

    def take(self, group: Group) -> None:
        check_all_fit(group, self._vllm_config.model_config.dtype)
        with self._loading():
            if self._before is None:
                self._start()
            # Copies, as vLLM keeps them until their layer is complete.
            loaded = self._model.load_weights((name, tensor.clone()) for name, tensor in group)
            self._awaited -= self._awaited if loaded is None else set(loaded)

    def commit(self, version: int) -> None:
        if self._awaited:
            raise InputError(f"none of the trainer's tensors is loaded into {some_of(sorted(self._awaited))}")
        self._finish()
        super().commit(version)

    def abort(self, aftermath: Aftermath) -> None:
        super().abort(aftermath)
        with contextlib.suppress(Exception):  # It puts the model's own tensors back, and then may miss some.
            self._finish()

    def fallback_reasons(self) -> Mapping[str, str]:
        return {EVERY_TENSOR: self._reason}

    def _start(self) -> None:
        self._before = Snapshot(names_of(self._model))
        before = {name for name, one in self._model.named_parameters() if one.dim() and one.numel()}
        for module in self._model.modules():
            ready_for_repacking(module)
        _releases.start_reload(self._model)
        # Not those that post-processing makes, nor the scales of the KV cache, which have defaults.
        self._awaited = {
            name
            for name, _ in self._model.named_parameters()
            if name in before and not _releases.is_attention(self._model.get_submodule(name.rpartition(".")[0]))
        }

    def _finish(self) -> None:
        before, self._before = self._before, None
        if before is not None:
            with self._loading():
                _releases.finish_reload(self._model, self._vllm_config, self._adapter.device())
                before.keep_addresses()

    @contextlib.contextmanager
    def _loading(self) -> Iterator[None]:
        with torch.no_grad(), torch.device(self._adapter.device()), as_at_start(self._vllm_config):
            yield
