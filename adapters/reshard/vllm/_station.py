"""One vLLM worker's end of a connection."""

import logging
from dataclasses import replace
from functools import cache
from typing import Any

import torch

from reshard._engines import EngineWorker, WeightState, WorkerConfig
from reshard._errors import InputError
from reshard.vllm import _draft, _releases
from reshard.vllm._obstacles import obstacle_in

log = logging.getLogger("reshard")


def engine_worker_for(worker: Any, settings: WorkerConfig) -> EngineWorker:
    if obstacle := obstacle_of(worker):
        raise InputError(obstacle)
    from reshard.vllm._sinks import ReloadSink, TracedSink

    holding, why = (
        weight_state_of(worker),
        _why_untraceable(),
    )  # First, as a sink cannot tell whether the worker has slept.
    sink = ReloadSink(worker, holding, why) if why else TracedSink(worker, settings)
    place = _place(worker.vllm_config.parallel_config, settings.world_size)
    for warning in warnings_of(worker):
        log.warning(warning)
    return EngineWorker(sink, with_defaults(settings), *place)


def with_defaults(settings: WorkerConfig) -> WorkerConfig:
    """vLLM has measured what is free on the GPU, and counts on it. So by default, ours is given back."""
    return replace(settings, keep_device_memory=bool(settings.keep_device_memory))


def weight_state_of(worker: Any) -> WeightState:
    is_loaded = worker.vllm_config.load_config.load_format != "dummy" and not _releases.may_have_slept(worker)
    return WeightState.of(worker.model_runner.get_model(), is_loaded)


def obstacle_of(worker: Any) -> str | None:
    """Why neither level 2 nor level 3 can be had."""
    try:
        import vllm.model_executor.model_loader.reload  # noqa: F401

        import reshard.vllm._sinks  # noqa: F401

        return obstacle_in(worker.model_runner.get_model(), worker.vllm_config)
    except (AttributeError, ImportError) as error:
        return f"reshard cannot work with vLLM {_releases.version()}: {error}"


def warnings_of(worker: Any) -> list[str]:
    warnings = _releases.losses(worker)
    if _draft.has_draft(worker.vllm_config):
        warnings.append(_draft.STALE)
    if why := _why_untraceable():
        warnings.append(f"{why}, so every tensor travels whole")
    return warnings


@cache
def _why_untraceable() -> str | None:
    try:
        import reshard.vllm._model  # noqa: F401

        _releases.require_attributes()
    except (ImportError, OSError) as error:
        return f"reshard cannot trace the loader of vLLM {_releases.version()} ({error})"
    return None


def _place(parallel: Any, world_size: int | None) -> tuple[int, int]:
    """All data-parallel engines are one replica. Those of a dense model do not know of each other."""
    if parallel.distributed_executor_backend == "external_launcher":
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    rank = parallel.data_parallel_index * parallel.world_size + parallel.rank
    size = world_size or parallel.world_size * parallel.data_parallel_size
    if rank >= size:
        raise InputError(f"this worker is rank {rank} of a data-parallel vLLM; give world_size, the number of workers")
    return rank, size
