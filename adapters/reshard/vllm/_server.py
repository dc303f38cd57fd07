"""The controls of a server, through its routes for development."""

import contextlib
import http.client
import json
from typing import Any
from urllib.parse import urlsplit

from reshard._errors import InputError, PeerError, SystemError
from reshard._rendezvous.sockets import http_connection
from reshard.vllm._controls import Controls
from reshard.vllm._worker import STEP


class Server(Controls):
    """vLLM's API key does not cover these routes, so none is sent."""

    def __init__(self, url: str, timeout: float) -> None:
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            is_valid = False
        # The URL is not quoted, as it may hold a secret.
        if not is_valid or "@" in parts.netloc or parts.query:
            raise InputError("the server's URL should be like http://host:8000, with no user, password or query")
        self._parts = parts._replace(path=parts.path.rstrip("/"))
        super().__init__(f"vLLM at {self._parts.geturl()}", timeout)

    def call_workers(self, step: str, argument: str) -> list[Any]:
        body = {"method": STEP, "args": [argument]}
        return list(self._request("POST", "collective_rpc", body, self._seconds_for(step))["results"])

    def world_size(self) -> int:
        return int(self._request("GET", "get_world_size")["world_size"])

    def is_sleeping(self) -> bool:
        return bool(self._request("GET", "is_sleeping")["is_sleeping"])

    def wake_up(self, tag: str) -> None:
        self._request("POST", f"wake_up?tags={tag}")

    def pause(self, mode: str, clear_cache: bool) -> None:
        self._request("POST", f"pause?mode={mode}&clear_cache={json.dumps(clear_cache)}")

    def flush(self) -> bool:
        self._request("POST", "reset_encoder_cache")
        reply = self._request("POST", "reset_prefix_cache?reset_running_requests=true&reset_external=true")
        return reply is None or bool(reply["success"])  # 0.24 gives no answer, and fails if its own cache stays.

    def version(self) -> str | None:
        with contextlib.suppress(InputError):  # There is no such route.
            return str(self._request("GET", "weight_info")["weight_version"])
        return None

    def set_version(self, version: str) -> None:
        self._request("POST", "update_weight_version", {"new_version": version})

    def _request(self, verb: str, route: str, body: dict[str, Any] | None = None, seconds: float | None = None) -> Any:
        parts, name = self._parts, route.partition("?")[0]
        connection = http_connection(parts.netloc, None, seconds or self._timeout, secure=parts.scheme == "https")
        try:
            headers = {"Content-Type": "application/json"}
            connection.request(verb, f"{parts.path}/{route}", json.dumps(body) if body else None, headers)
            response = connection.getresponse()
            text = response.read().decode(errors="replace")
        except (OSError, http.client.HTTPException) as error:
            raise PeerError(f"{self} did not answer /{name}: {error!r}") from None
        finally:
            connection.close()
        if response.status == 404:
            raise InputError(f"{self} has no /{name}; start it with VLLM_SERVER_DEV_MODE=1")
        if response.status != 200:
            raise SystemError(f"{self} failed /{name} with status {response.status}: {text[:1000]}")
        return json.loads(text) if text else None
