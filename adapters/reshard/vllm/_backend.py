"""The weight-transfer backend "reshard", for a framework that makes vLLM's own calls. Only vLLM imports this."""

from dataclasses import asdict, dataclass, field
from typing import Any

from vllm.distributed.weight_transfer.base import WeightTransferEngine, WeightTransferUpdateInfo

from reshard._errors import InputError
from reshard._tracing import Settings, Station
from reshard.vllm._station import station_for


@dataclass
class _InitInfo:
    """As for WorkerExtension.reshard_receive."""

    address: str
    replica: int = 0
    level: int = 3
    check: bool = False
    timeout: float = Settings.timeout
    world_size: int | None = None
    token: str | None = field(default=None, repr=False)


@dataclass
class _Nothing(WeightTransferUpdateInfo):  # type: ignore[misc, unused-ignore]
    """The trainer's Sender says what there is to know."""


class Backend(WeightTransferEngine):  # type: ignore[misc, type-arg, unused-ignore]
    init_info_cls = _InitInfo
    update_info_cls = _Nothing
    supports_draft_weight_update = False

    _station: Station | None = None
    _received = False

    def init_transfer_engine(self, init_info: _InitInfo) -> None:
        self.shutdown()
        self._station = station_for(self.model, self.vllm_config, self.device, Settings(**asdict(init_info)))

    def start_weight_update(self) -> None:
        self._received = False

    def update_weights(self, update_info: dict[str, Any]) -> None:
        # The base class would go on to synchronise the whole accelerator, whether or not there is one.
        self.receive_weights(self.parse_update_info(update_info))

    def receive_weights(self, update_info: _Nothing) -> None:
        if self._station is None:
            raise InputError("call init_weight_transfer_engine first, with the address of the trainer's Sender")
        self._station.receive()
        self._received = True

    def finish_weight_update(self) -> None:
        if not self._received:
            raise InputError("no weights have arrived: call update_weights while the trainer sends")

    def shutdown(self) -> None:
        if self._station is not None:
            self._station.close()
        self._station = None
