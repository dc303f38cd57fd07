"""The weight-transfer backend "reshard", for a framework that makes vLLM's own calls. Only vLLM imports this.

vLLM's worker guards those calls, and lends memory for them.
"""

import inspect
from dataclasses import dataclass
from functools import partial
from typing import Any

from vllm.distributed.weight_transfer.base import WeightTransferEngine, WeightTransferUpdateInfo

from reshard import InputError
from reshard._engines import EngineWorker, WorkerConfig
from reshard.vllm._adapter import adapter_for

if not hasattr(WeightTransferEngine, "start_weight_update"):
    raise InputError('the backend "reshard" needs vLLM 0.26 or later; use reshard.vllm.WorkerExtension instead')


@dataclass
class _Nothing(WeightTransferUpdateInfo):  # type: ignore[misc, unused-ignore]
    """The trainer's Sender says what there is to know."""


class Backend(WeightTransferEngine):  # type: ignore[misc, type-arg, unused-ignore]
    init_info_cls = WorkerConfig
    update_info_cls = _Nothing
    supports_draft_weight_update = False

    _worker: EngineWorker | None = None
    _received = False

    def init_transfer_engine(self, init_info: WorkerConfig) -> None:
        self.shutdown()
        worker = EngineWorker(partial(adapter_for, self._calling_worker(), in_session=True))
        worker.open(init_info)
        self._worker, self._init_info = worker, init_info

    def start_weight_update(self) -> None:
        self._received = False

    def update_weights(self, update_info: dict[str, Any]) -> None:
        # The base class would go on to synchronise the whole accelerator, whether or not there is one.
        self.receive_weights(self.parse_update_info(update_info))

    def receive_weights(self, update_info: _Nothing) -> None:
        if self._worker is None:
            raise InputError("call init_weight_transfer_engine first, with the address of the trainer's Sender")
        self._worker.receive(self._init_info)
        self._received = True

    def finish_weight_update(self) -> None:
        if not self._received:
            raise InputError("no weights have arrived: call update_weights while the trainer sends")

    def shutdown(self) -> None:
        if self._worker is not None:
            self._worker.close()
        self._worker = None

    @staticmethod
    def trainer_send_weights(*arguments: Any, **options: Any) -> None:
        raise InputError("the trainer sends with reshard.Sender")

    def _calling_worker(self) -> Any:
        """Only the worker knows of sleep and of a draft model, and vLLM does not hand it over. But it is the caller."""
        for caller in (call.frame.f_locals.get("self") for call in inspect.stack(0)):
            if getattr(caller, "weight_transfer_engine", None) is self:
                return caller
        raise InputError("only vLLM's worker can set up this backend; call init_weight_transfer_engine")
