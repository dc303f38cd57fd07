"""What `rollout.checkpoint_engine` says."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from verl.utils.device import get_device_id, get_device_name

from reshard import InputError, Options

BACKEND = "reshard"
KEY = f"rollout.checkpoint_engine.engine_kwargs.{BACKEND}"

_FLAGS = ("check", "audit", "staged", "cuda_ipc")
_PROOFS = ("digest", "compare_replicas")
_RESOURCES = ("threads", "device_bytes", "keep_device_memory")
_OPTIONS = ("delta", "fan_out", "skip_unused", *_PROOFS, "timeout", "transport", *_RESOURCES)


def engine_arguments(config: Any) -> Mapping[str, Any]:
    """Those that verl's `config` for the rollout passes on to the engine."""
    return config.engine_kwargs.get(config.name) or {}


@dataclass(frozen=True)
class Settings:
    given_options: Options
    level: int | None  # None is the highest that can be had.
    has_chosen_fan_out: bool
    check: bool
    audit: bool
    staged: bool
    cuda_ipc: bool

    @staticmethod
    def parse(bucket_bytes: int, given: Mapping[str, Any]) -> "Settings":
        known = ("level", *_FLAGS, *_OPTIONS)
        if unknown := sorted(set(given) - set(known)):
            raise InputError(f"{KEY} has no key {unknown[0]!r}; its keys are {', '.join(known)}")
        level, flags = given.get("level"), {name: given.get(name, False) for name in _FLAGS}
        if level not in (None, 1, 2, 3):
            raise InputError(f"{KEY}.level is {level!r}, but must be 1, 2 or 3")
        for name, value in flags.items():
            if not isinstance(value, bool):
                raise InputError(f"{KEY}.{name} is {value!r}, but must be true or false")
        if bucket_bytes <= 0:
            raise InputError(f"update_weights_bucket_megabytes is {bucket_bytes >> 20}, but must be positive")
        # Training and the KV cache each want all of the GPU's memory. verl's own path, too, lets a loader skip tensors.
        chosen: dict[str, Any] = {"keep_device_memory": False, "skip_unused": True}
        chosen |= {name: given[name] for name in _OPTIONS if name in given}
        settings = Settings(Options(group_bytes=bucket_bytes, **chosen), level, "fan_out" in given, **flags)
        if settings.audit and settings.given_options.digest is False:
            raise InputError(f"{KEY}.audit compares digests, so it cannot go with digest=false")
        settings.require(level or 3, f"the level is set to {level}")
        return settings

    @staticmethod
    def of(config: Any) -> "Settings":
        """`config` is verl's for the rollout."""
        transfer = config.checkpoint_engine
        given = transfer.engine_kwargs.get(BACKEND) or {}
        settings = Settings.parse(transfer.update_weights_bucket_megabytes << 20, given)
        if settings.staged and transfer.backend != BACKEND:
            raise InputError(f"{KEY}.staged needs the backend {BACKEND}: colocated replicas do not serve in an update")
        for name in "audit", "staged":
            if getattr(settings, name) and config.name == "vllm" and config.data_parallel_size > 1:
                raise InputError(f"{KEY}.{name} cannot be had: a data-parallel vLLM tells only of its first engine")
        return settings

    @property
    def timeout(self) -> float:
        return self.given_options.timeout

    @cached_property
    def options(self) -> Options:
        """For a worker. Its GPU is named, as the parameters may be offloaded."""
        return replace(self.given_options, device=get_device_id() if get_device_name() == "cuda" else None)

    @property
    def proof(self) -> str | None:
        """A key that the user has turned on, and that only our own transfer can honour."""
        return next((name for name in _PROOFS if getattr(self.given_options, name)), None)

    def require(self, highest: int, why: str) -> None:
        """Refuses what needs a level above `highest`."""
        if (self.level or 0) > highest:
            raise InputError(f"{KEY}.level is {self.level}, which cannot be had: {why}")
        for name in "audit", "staged":
            if getattr(self, name) and highest < 3:
                raise InputError(f"{KEY}.{name} needs sharded updates (level=3), which cannot be had: {why}")
