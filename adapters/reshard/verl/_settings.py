"""What `rollout.checkpoint_engine` says."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from reshard import InputError, Options

KEY = "rollout.checkpoint_engine.engine_kwargs.reshard"


@dataclass(frozen=True)
class Settings:
    options: Options
    level: int | None  # None is the highest that can be had.
    check: bool

    @staticmethod
    def parse(bucket_bytes: int, given: Mapping[str, Any]) -> "Settings":
        known = ("level", "check", "timeout", "transport", "threads")
        if unknown := sorted(set(given) - set(known)):
            raise InputError(f"{KEY} has no key {unknown[0]!r}; its keys are {', '.join(known)}")
        options = dict(given)
        level, check = options.pop("level", None), options.pop("check", False)
        if level not in (None, 1, 2, 3):
            raise InputError(f"{KEY}.level is {level!r}, but must be 1, 2 or 3")
        if bucket_bytes <= 0:
            raise InputError(f"update_weights_bucket_megabytes is {bucket_bytes >> 20}, but must be positive")
        return Settings(Options(group_bytes=bucket_bytes, **options), level, check)

    @staticmethod
    def of(checkpoint_engine: Any) -> "Settings":
        given = checkpoint_engine.engine_kwargs.get("reshard") or {}
        return Settings.parse(checkpoint_engine.update_weights_bucket_megabytes << 20, given)
