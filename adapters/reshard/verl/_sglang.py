"""verl's adapter for SGLang, with our update."""

from typing import Any

from verl.workers.rollout.sglang_rollout.sglang_rollout import ServerAdapter

from reshard.verl._rollout import Rollout


class SglangRollout(Rollout, ServerAdapter):  # type: ignore[misc, unused-ignore]
    _engine: Any

    def _talks_to_server(self) -> bool:
        return bool(self._has_server and self._is_server_tp_leader())

    async def _server(self) -> Any:
        await self._init_server_adapter()
        return None if self._engine is None else self.server_actor

    def _forget_server(self) -> None:
        self._engine = None
