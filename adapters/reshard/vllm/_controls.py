from abc import ABC, abstractmethod
from typing import Any

_MOST_PHASES = 8  # Of connecting and updating. Each may take the whole timeout.


class Controls(ABC):
    """The calls that an update makes on one engine, wherever that lives. Each raises PeerError after its deadline."""

    is_in_process = False  # Its worker is in this process.

    def __init__(self, name: str, timeout: float) -> None:
        self._name, self._timeout = name, timeout

    def __str__(self) -> str:
        return self._name

    def needs_this_thread(self) -> bool:
        """Whether the engine cannot answer while the calling thread waits."""
        return False

    @abstractmethod
    def call_workers(self, step: str, argument: str) -> list[Any]: ...

    @abstractmethod
    def world_size(self) -> int:
        """The number of workers that these calls reach."""

    @abstractmethod
    def is_sleeping(self) -> bool:
        """True if it is merely paused, too."""

    @abstractmethod
    def wake_up(self, tag: str) -> None:
        """Wakes "weights", "kv_cache" or just "scheduling". The engine resumes as soon as no memory sleeps."""

    @abstractmethod
    def pause(self, mode: str, clear_cache: bool) -> None: ...

    @abstractmethod
    def flush(self) -> bool:
        """Empties the encoder cache and the prefix cache. Returns whether it could."""

    @abstractmethod
    def version(self) -> str | None:
        """None in a release that has no weight version."""

    @abstractmethod
    def set_version(self, version: str) -> None: ...

    def _seconds_for(self, step: str) -> float:
        return self._timeout * (_MOST_PHASES if step in ("receive", "start_staging") else 1)
