"""The client of a server, through its routes for development."""

import contextlib
import json
from typing import Any

from reshard import InputError, SystemError
from reshard._control.http import HttpClient
from reshard._engines import WorkerRequest
from reshard.vllm._client import VllmClient
from reshard.vllm._worker import STEP


class ServerClient(VllmClient):
    """vLLM's API key does not cover these routes, so none is sent."""

    def __init__(self, url: str, requests: str, timeout: float) -> None:
        self._http = HttpClient("vLLM", url)
        super().__init__(str(self._http), requests, timeout)

    def _get_status(self, request: WorkerRequest) -> tuple[str | None, bool, list[str]]:
        version = None
        with contextlib.suppress(InputError):  # There is no such route.
            version = str(self._request("GET", "weight_info")["weight_version"])
        return version, self._is_sleeping(), self._collective_rpc(request, self._timeout)

    def _collective_rpc(self, request: WorkerRequest, seconds: float) -> list[str]:
        body = {"method": STEP, "args": [request.encode()]}
        return list(self._request("POST", "collective_rpc", body, seconds)["results"])

    def _get_world_size(self) -> int:
        return int(self._request("GET", "get_world_size")["world_size"])

    def _is_sleeping(self) -> bool:
        return bool(self._request("GET", "is_sleeping")["is_sleeping"])

    def _wake_up(self, tag: str) -> None:
        self._request("POST", f"wake_up?tags={tag}")

    def _pause(self, mode: str, clear_cache: bool) -> None:
        self._request("POST", f"pause?mode={mode}&clear_cache={json.dumps(clear_cache)}")

    def _reset_caches(self) -> bool:
        self._request("POST", "reset_encoder_cache")
        reply = self._request("POST", "reset_prefix_cache?reset_running_requests=true&reset_external=true")
        return reply is None or bool(reply["success"])  # 0.24 gives no answer, and fails if its own cache stays.

    def _update_version(self, version: str) -> None:
        self._request("POST", "update_weight_version", {"new_version": version})

    def _request(self, verb: str, route: str, body: dict[str, Any] | None = None, seconds: float | None = None) -> Any:
        status, text = self._http.request(verb, route, seconds or self._timeout, json.dumps(body) if body else None)
        name = route.partition("?")[0]
        if status == 404:
            raise InputError(f"{self} has no /{name}; start it with VLLM_SERVER_DEV_MODE=1")
        if status != 200:
            raise SystemError(f"{self} failed /{name} with status {status}: {text[:1000]}")
        return json.loads(text) if text else None
