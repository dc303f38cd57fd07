"""What the trainer asks of an engine's ranks, and what each of them answers. Both travel as JSON text."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Literal, get_args

from reshard import Audit, Options
from reshard._engines.weight_state import WeightState
from reshard._errors import Failure, InputError
from reshard._rendezvous.wire import parse

Step = Literal["status", "receive", "start_staging", "swap", "audit", "set_label", "close"]


@dataclass(frozen=True)
class WorkerConfig:
    """How a rank connects to the trainer. It keeps its connection for as long as this stays equal."""

    address: str
    replica: int = 0
    level: int = 3
    check: bool = False
    timeout: float = Options.timeout
    world_size: int | None = None  # The number of ranks in the replica, if they do not know it.
    token: str | None = field(default=None, repr=False)
    threads: int | None = None
    keep_device_memory: bool | None = None
    connection: str = ""  # Tells apart Senders that have had the same address.


@dataclass(frozen=True)
class WorkerRequest:
    step: Step
    config: WorkerConfig | None = None  # The connection that "receive" and "start_staging" use, or "close" ends.
    version: int = 0  # For "swap".
    label: str = ""  # For "set_label": the version of the weights, if the engine itself keeps none.
    forget: bool = False  # The weights are lost, although a rank may not see that.

    def encode(self) -> str:
        return json.dumps(asdict(self))

    @staticmethod
    def decode(text: str) -> "WorkerRequest":
        try:
            fields = json.loads(text)
            if fields["step"] in get_args(Step):
                return WorkerRequest(**fields | {"config": fields["config"] and WorkerConfig(**fields["config"])})
        except (KeyError, TypeError, ValueError):
            pass  # The text may have a token, so no error quotes it.
        raise InputError("the engine cannot read the request; do both sides have the same release of reshard?")


@dataclass(frozen=True)
class WorkerStatus:
    host: str
    connection: str  # As in the WorkerConfig, or empty if the rank has none.
    label: str
    is_asleep: bool
    lends_memory: bool
    unsupported_reason: str | None


@dataclass(frozen=True)
class WorkerReply:
    """After a failed step, an engine has its old weights only if none of its ranks `has_written`."""

    weights: WeightState  # After the step.
    has_written: bool = False  # The step has changed the weights, in part or in whole.
    failure: Failure | None = None
    warnings: list[str] = field(default_factory=list)
    status: WorkerStatus | None = None
    audit: Audit | None = None

    def encode(self) -> str:
        return json.dumps(asdict(self))

    @staticmethod
    def decode(text: str) -> "WorkerReply":
        return parse(text, WorkerReply)


def first_failure(replies: Iterable[WorkerReply]) -> Failure | None:
    return next((reply.failure for reply in replies if reply.failure), None)
