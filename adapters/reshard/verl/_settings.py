"""What `rollout.checkpoint_engine` says."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from verl.utils.device import get_device_id, get_device_name

from reshard import InputError, Options

KEY = "rollout.checkpoint_engine.engine_kwargs.reshard"


@dataclass(frozen=True)
class Settings:
    options: Options
    level: int | None  # None is the highest that can be had.
    check: bool
    cuda_ipc: bool

    @staticmethod
    def parse(bucket_bytes: int, given: Mapping[str, Any]) -> "Settings":
        known = ("level", "check", "cuda_ipc", "timeout", "transport", "threads", "device_bytes", "keep_device_memory")
        if unknown := sorted(set(given) - set(known)):
            raise InputError(f"{KEY} has no key {unknown[0]!r}; its keys are {', '.join(known)}")
        # The GPU is named, as the parameters may be offloaded. Training and the KV cache each want all its memory.
        options: dict[str, Any] = {
            "device": get_device_id() if get_device_name() == "cuda" else None,
            "keep_device_memory": False,
        }
        options |= given
        level, check = options.pop("level", None), options.pop("check", False)
        cuda_ipc = options.pop("cuda_ipc", False)
        if level not in (None, 1, 2, 3):
            raise InputError(f"{KEY}.level is {level!r}, but must be 1, 2 or 3")
        if bucket_bytes <= 0:
            raise InputError(f"update_weights_bucket_megabytes is {bucket_bytes >> 20}, but must be positive")
        return Settings(Options(group_bytes=bucket_bytes, **options), level, check, cuda_ipc)

    @staticmethod
    def of(checkpoint_engine: Any) -> "Settings":
        given = checkpoint_engine.engine_kwargs.get("reshard") or {}
        return Settings.parse(checkpoint_engine.update_weights_bucket_megabytes << 20, given)
