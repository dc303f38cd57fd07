"""vLLM's ModelAdapter. It imports vLLM late, so that a name which has gone costs just the feature that needs it."""

import contextlib
from collections.abc import Iterator
from functools import cache
from typing import Any

import torch

from reshard import InputError, Sink
from reshard._engines import ModelAdapter, WeightState
from reshard.vllm import _releases, _requirements


def adapter_for(worker: Any, *, in_session: bool = False) -> "VllmAdapter":
    if _untraceable_reason():
        return VllmAdapter(worker, in_session=in_session)
    from reshard.vllm._traced_adapter import TracedVllmAdapter

    return TracedVllmAdapter(worker, in_session=in_session)


@cache
def _untraceable_reason() -> str | None:
    try:
        import reshard.vllm._traced_adapter  # noqa: F401

        _releases.require_attributes()
    except (ImportError, OSError) as error:
        return f"reshard cannot trace the loader of vLLM {_releases.version()} ({error})"
    return None


class VllmAdapter(ModelAdapter):
    """The worker around the model. TracedVllmAdapter adds what the tracer needs, which takes vLLM's private names."""

    keep_device_memory = False  # vLLM has measured what is free on the GPU, and counts on it.

    def __init__(self, worker: Any, *, in_session: bool) -> None:
        """With `in_session`, updates come within vLLM's own calls, which keep its record and lend its memory."""
        super().__init__(worker.model_runner.get_model())
        self._worker, self._in_session = worker, in_session

    def device(self) -> torch.device:
        return torch.device(self._worker.device)

    def config_json(self) -> str | None:
        from reshard.vllm._loading import config_text

        return config_text(self._config)

    def unsupported_reason(self) -> str | None:
        try:
            import vllm.model_executor.model_loader.reload  # noqa: F401

            import reshard.vllm._loading  # noqa: F401

            return _requirements.unsupported_reason(self.model, self._config)
        except (AttributeError, ImportError) as error:
            return f"reshard cannot work with vLLM {_releases.version()}: {error}"

    def own_sink(self) -> Sink | None:
        from reshard.vllm._reload_sink import ReloadSink

        reason = _untraceable_reason()
        return ReloadSink(self, self._config, reason) if reason else None

    def is_known_release(self) -> bool:
        return _releases.is_known()

    def warnings(self) -> list[str]:
        warnings = _releases.losses(self._worker)
        if _requirements.has_draft(self._config):
            warnings.append(_requirements.STALE_DRAFT)
        if reason := _untraceable_reason():
            warnings.append(f"{reason}, so every tensor travels whole")
        return warnings

    def rank_and_size(self, size: int | None) -> tuple[int, int]:
        """All data-parallel engines are one replica. Those of a dense model do not know of each other."""
        parallel = self._config.parallel_config
        if parallel.distributed_executor_backend == "external_launcher":
            return super().rank_and_size(size)
        rank = parallel.data_parallel_index * parallel.world_size + parallel.rank
        size = size or parallel.world_size * parallel.data_parallel_size
        if rank >= size:
            raise InputError(
                f"this worker is rank {rank} of a data-parallel vLLM; give world_size, the number of workers"
            )
        return rank, size

    def is_loaded(self) -> bool:
        return not (self._started_with_dummies or _releases.may_have_slept(self._worker))

    def state_in_sleep(self) -> WeightState | None:
        is_asleep, is_dropped = _releases.sleep_of(self._worker) or (True, True)
        return (WeightState.ABSENT if is_dropped else WeightState.VALID) if is_asleep else None

    def lends_memory(self) -> bool:
        return _releases.lends_memory(self._worker)

    def is_marked_incomplete(self) -> bool:
        return not self._in_session and _releases.is_incomplete(self._worker)

    def mark_incomplete(self, is_incomplete: bool) -> None:
        if not self._in_session:
            _releases.set_incomplete(self._worker, is_incomplete)

    def check_writable(self) -> None:
        _requirements.refuse_blank_draft(self._worker)

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        try:
            if self._in_session:
                yield
                return
            with _releases.borrowing_memory(self._worker) or contextlib.nullcontext():
                yield
                _releases.tell_runner(self._worker)
        finally:
            torch.cuda.empty_cache()  # The scratch memory of repacking.

    @property
    def _config(self) -> Any:
        return self._worker.vllm_config

    @property
    def _started_with_dummies(self) -> bool:
        return bool(self._config.load_config.load_format == "dummy")
