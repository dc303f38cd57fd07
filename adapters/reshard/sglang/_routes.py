from abc import ABC, abstractmethod
from typing import Any


class Routes(ABC):
    """A way to reach one engine. Its requests are named like the routes of SGLang's server."""

    def __init__(self, name: str, identity: str) -> None:
        self._name = name
        self.identity = identity  # Equal on all ranks that were given the same engine.

    def __str__(self) -> str:
        return self._name

    @abstractmethod
    def call(self, route: str, timeout: float, **fields: Any) -> dict[str, Any]:
        """Raises unless the request succeeded."""

    @abstractmethod
    def has(self, route: str, timeout: float) -> bool: ...

    @abstractmethod
    def is_ready(self, timeout: float) -> bool:
        """Whether it takes requests, and so is not paused."""

    @abstractmethod
    def shares_memory(self, timeout: float) -> bool: ...

    def needs_this_thread(self) -> bool:
        return False
