"""One vLLM worker's end of a connection."""

from typing import Any

import torch

from reshard._errors import InputError
from reshard._tracing import EngineSink, Settings, Station


def station_for(model: torch.nn.Module, config: Any, device: torch.device, settings: Settings) -> Station:
    try:
        from reshard.vllm._model import VllmModel
    except ImportError as error:
        from vllm import __version__

        raise InputError(f"reshard supports vLLM 0.35, and cannot work with {__version__}: {error}") from error

    sink = EngineSink(VllmModel(model, config, device), level=settings.level, check=settings.check)
    return Station(sink, settings, *_place(config.parallel_config, settings.world_size))


def _place(parallel: Any, world_size: int | None) -> tuple[int, int]:
    """All data-parallel engines are one replica. Those of a dense model do not know of each other."""
    if parallel.distributed_executor_backend == "external_launcher":
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    rank = parallel.data_parallel_index * parallel.world_size + parallel.rank
    size = world_size or parallel.world_size * parallel.data_parallel_size
    if rank >= size:
        raise InputError(f"this worker is rank {rank} of a data-parallel vLLM; give world_size, the number of workers")
    return rank, size
