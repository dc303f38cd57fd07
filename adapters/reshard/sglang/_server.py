"""The routes of a server, over HTTP."""

import base64
import json
import socket
from typing import Any

from reshard import InputError, SystemError
from reshard._control.http import HttpClient
from reshard.sglang._routes import Routes
from reshard.sglang._whole.shared_memory import shares_memory

_QUERIES = ("server_info", "model_info")


class Server:
    """An SGLang server at `url`, with the keys that it was given as --api-key and --admin-api-key."""

    def __init__(self, url: str, *, api_key: str | None = None, admin_api_key: str | None = None) -> None:
        self._http = HttpClient("SGLang", url)
        for name, key in (("api_key", api_key), ("admin_api_key", admin_api_key)):
            if key is not None and not (isinstance(key, str) and key.isascii() and key.isprintable()):
                raise InputError(f"{name} must be a string of printable ASCII; does it end in a newline?")
        self._keys = api_key, admin_api_key

    def __repr__(self) -> str:
        return f"Server({self._http.url!r})"

    def __str__(self) -> str:
        return str(self._http)


class ServerRoutes(Routes):
    def __init__(self, server: Server) -> None:
        self._http, (self._api_key, self._admin_api_key) = server._http, server._keys
        http = self._http
        is_loopback = http.host in ("localhost", "::1", "0.0.0.0") or http.host.startswith("127.")
        super().__init__(str(http), f"{socket.gethostname()}:{http.port}{http.prefix}" if is_loopback else http.url)

    def call(self, route: str, timeout: float, **fields: Any) -> dict[str, Any]:
        if route in _QUERIES:
            status, text = self._get(route, timeout)
        else:
            body = json.dumps(fields, default=lambda payload: base64.b64encode(payload).decode())
            status, text = self._http.request("POST", route, timeout, body, self._admin_api_key or self._api_key)
        try:
            reply = json.loads(text)
        except ValueError:
            reply = None
        reply = reply if isinstance(reply, dict) else {}
        if status == 200 and reply.get("success", True):
            return reply
        if status == 401:
            wanted = "api_key" if route in _QUERIES else "admin_api_key (or api_key, if the server has only that)"
            raise InputError(f"{self} refused /{route}: {wanted} is missing or wrong")
        if status == 403:
            raise InputError(f"{self} refused /{route}: start it with --admin-api-key, and give that key to Server")
        if status == 404:
            raise InputError(f"{self} has no /{route}: is it SGLang 0.5.12 or later?")
        message = str(reply.get("message", text))
        for key in filter(None, (self._api_key, self._admin_api_key)):
            message = message.replace(key, "<key>")
        raise SystemError(f"{self} failed /{route} with status {status}: {message.strip()[:1000]}")

    def has(self, route: str, timeout: float) -> bool:
        return self._get(route, timeout)[0] != 404  # A GET has no effect.

    def is_ready(self, timeout: float) -> bool:
        return self._get("ready", timeout)[0] != 503

    def shares_memory(self, timeout: float) -> bool:
        return shares_memory(self._http.host, self._http.port)

    def _get(self, route: str, timeout: float) -> tuple[int, str]:
        return self._http.request("GET", route, timeout, key=self._api_key)
