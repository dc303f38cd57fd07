"""The weight-transfer backend "reshard", for a framework that makes vLLM's own calls. Only vLLM imports this.

vLLM's worker guards those calls, and lends memory for them.
"""

import inspect
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from vllm.distributed.weight_transfer.base import WeightTransferEngine, WeightTransferUpdateInfo

from reshard._engines import EngineWorker, WorkerConfig
from reshard._errors import InputError
from reshard.vllm._station import engine_worker_for

if not hasattr(WeightTransferEngine, "start_weight_update"):
    raise InputError('the backend "reshard" needs vLLM 0.26 or later; use reshard.vllm.WorkerExtension instead')


@dataclass
class _InitInfo:
    """As for WorkerExtension.reshard_receive."""

    address: str
    replica: int = 0
    level: int = 3
    check: bool = False
    timeout: float = WorkerConfig.timeout
    world_size: int | None = None
    token: str | None = field(default=None, repr=False)


@dataclass
class _Nothing(WeightTransferUpdateInfo):  # type: ignore[misc, unused-ignore]
    """The trainer's Sender says what there is to know."""


class Backend(WeightTransferEngine):  # type: ignore[misc, type-arg, unused-ignore]
    init_info_cls = _InitInfo
    update_info_cls = _Nothing
    supports_draft_weight_update = False

    _station: EngineWorker | None = None
    _received = False

    def init_transfer_engine(self, init_info: _InitInfo) -> None:
        self.shutdown()
        self._station = engine_worker_for(self._worker(), WorkerConfig(**asdict(init_info)))

    def start_weight_update(self) -> None:
        self._received = False

    def update_weights(self, update_info: dict[str, Any]) -> None:
        # The base class would go on to synchronise the whole accelerator, whether or not there is one.
        self.receive_weights(self.parse_update_info(update_info))

    def receive_weights(self, update_info: _Nothing) -> None:
        if self._station is None:
            raise InputError("call init_weight_transfer_engine first, with the address of the trainer's Sender")
        try:
            self._station.receive()
        finally:
            torch.cuda.empty_cache()  # The scratch memory of repacking.
        self._received = True

    def finish_weight_update(self) -> None:
        if not self._received:
            raise InputError("no weights have arrived: call update_weights while the trainer sends")

    def shutdown(self) -> None:
        if self._station is not None:
            self._station.close()
        self._station = None

    @staticmethod
    def trainer_send_weights(*arguments: Any, **options: Any) -> None:
        raise InputError("the trainer sends with reshard.Sender")

    def _worker(self) -> Any:
        """Only the worker knows of sleep and of a draft model, and vLLM does not hand it over. But it is the caller."""
        for caller in (call.frame.f_locals.get("self") for call in inspect.stack(0)):
            if getattr(caller, "weight_transfer_engine", None) is self:
                return caller
        raise InputError("only vLLM's worker can set up this backend; call init_weight_transfer_engine")
