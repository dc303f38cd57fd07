"""verl's adapter for vLLM, with our update."""

from typing import Any

from verl.workers.rollout.vllm_rollout import ServerAdapter

from reshard.verl._rollout import Rollout


class VllmRollout(Rollout, ServerAdapter):  # type: ignore[misc, unused-ignore]
    server_handle: Any

    def _talks_to_server(self) -> bool:
        return bool(self._has_server)

    async def _server(self) -> Any:
        return self.server_handle if self._ensure_server_handle() else None

    def _forget_server(self) -> None:
        self.server_handle = None
