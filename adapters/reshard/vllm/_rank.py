"""One vLLM worker's end of a connection."""

from dataclasses import dataclass
from typing import Any

import torch

from reshard._errors import InputError
from reshard._options import Options
from reshard._receiver import Receiver
from reshard._report import Report
from reshard._tracing import EngineSink


@dataclass(frozen=True)
class Settings:
    address: str
    replica: int = 0
    level: int = 3
    check: bool = False
    timeout: float = Options.timeout
    world_size: int | None = None  # Of all data-parallel engines together. Those of a dense model do not know it.


def _place(parallel: Any, world_size: int | None) -> tuple[int, int]:
    if parallel.distributed_executor_backend == "external_launcher":
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    rank = parallel.data_parallel_index * parallel.world_size + parallel.rank
    size = world_size or parallel.world_size * parallel.data_parallel_size
    if rank >= size:
        raise InputError(f"this worker is rank {rank} of a data-parallel vLLM; give world_size, the number of workers")
    return rank, size


class Rank:
    def __init__(self, model: torch.nn.Module, config: Any, device: torch.device, settings: Settings) -> None:
        try:
            from reshard.vllm._model import VllmModel
        except ImportError as error:
            from vllm import __version__

            raise InputError(f"reshard supports vLLM 0.35, and cannot work with {__version__}: {error}") from error

        self.settings = settings
        self.sink = EngineSink(VllmModel(model, config, device), level=settings.level, check=settings.check)
        rank, size = _place(config.parallel_config, settings.world_size)
        options = Options(timeout=settings.timeout)
        self._receiver = Receiver(
            self.sink, settings.address, rank=rank, world_size=size, replica=settings.replica, options=options
        )

    def receive(self) -> Report:
        return self._receiver.receive()

    def close(self) -> None:
        self._receiver.close()
