"""The ways to reach SGLang, behind one method whose requests are named like the HTTP routes."""

import base64
import http.client
import json
import socket
from typing import Any, Protocol
from urllib.parse import urlsplit

from reshard._control.actors import is_actor
from reshard._errors import InputError, PeerError, SystemError
from reshard._rendezvous.sockets import http_connection
from reshard.sglang._engine import Actor, InProcess
from reshard.sglang._whole.shared_memory import shares_memory

_QUERIES = ("server_info", "model_info")


class Client(Protocol):
    def _call(self, route: str, timeout: float, **fields: Any) -> dict[str, Any]:
        """Raises unless the request succeeded."""

    def _identity(self) -> str:
        """Equal on all ranks that were given the same engine."""

    def _has_route(self, route: str, timeout: float) -> bool: ...

    def _is_ready(self, timeout: float) -> bool:
        """Whether it takes requests, and so is not paused."""

    def _shares_memory(self, timeout: float) -> bool: ...

    def _check_thread(self) -> None:
        """Raises if this thread must not wait for a call."""


def _encode(payload: bytes) -> str:
    return base64.b64encode(payload).decode()


class Server:
    """An SGLang server at `url`, with the keys that it was given as --api-key and --admin-api-key."""

    def __init__(self, url: str, *, api_key: str | None = None, admin_api_key: str | None = None) -> None:
        # No message here quotes what it refuses, which may hold a secret.
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            port = parts.port
        except ValueError:
            raise InputError("the server's URL is malformed; it should be like http://host:30000") from None
        if parts.scheme not in ("http", "https") or not parts.hostname or "@" in parts.netloc or parts.query:
            raise InputError("the server's URL should be like http://host:30000, with no user, password or query")
        for name, key in (("api_key", api_key), ("admin_api_key", admin_api_key)):
            if key is not None and not (isinstance(key, str) and key.isascii() and key.isprintable()):
                raise InputError(f"{name} must be a string of printable ASCII; does it end in a newline?")
        self._secure = parts.scheme == "https"
        self._host = parts.hostname
        self._port = port or (443 if self._secure else 80)
        self._prefix = parts.path.rstrip("/")
        self._url = f"{parts.scheme}://{parts.netloc}{self._prefix}"
        self._api_key = api_key
        self._admin_api_key = admin_api_key

    def __repr__(self) -> str:
        return f"Server({self._url!r})"

    def __str__(self) -> str:
        return f"SGLang at {self._url}"

    def _identity(self) -> str:
        is_loopback = self._host in ("localhost", "::1", "0.0.0.0") or self._host.startswith("127.")
        return f"{socket.gethostname()}:{self._port}{self._prefix}" if is_loopback else self._url

    def _has_route(self, route: str, timeout: float) -> bool:
        return self._exchange(route, timeout, None)[0] != 404  # By GET, which has no effect.

    def _is_ready(self, timeout: float) -> bool:
        return self._exchange("ready", timeout, None)[0] != 503

    def _shares_memory(self, timeout: float) -> bool:
        return shares_memory(self._host, self._port)

    def _check_thread(self) -> None:
        pass

    def _call(self, route: str, timeout: float, **fields: Any) -> dict[str, Any]:
        status, text = self._exchange(
            route, timeout, None if route in _QUERIES else json.dumps(fields, default=_encode)
        )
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

    def _exchange(self, route: str, timeout: float, body: str | None) -> tuple[int, str]:
        """It is never repeated, redirected or sent by proxy: a handle opens once, and a key is for this server."""
        headers = {"Content-Type": "application/json"}
        if key := self._api_key if body is None else self._admin_api_key or self._api_key:
            headers["Authorization"] = f"Bearer {key}"
        connection = http_connection(self._host, self._port, timeout, secure=self._secure)
        try:
            connection.request("GET" if body is None else "POST", f"{self._prefix}/{route}", body, headers)
            response = connection.getresponse()
            return response.status, response.read().decode(errors="replace")
        except (OSError, http.client.HTTPException) as error:
            cause = str(error) if isinstance(error, OSError) else type(error).__name__
            raise PeerError(f"{self} did not answer /{route}: {cause}") from None
        finally:
            connection.close()


def client_of(engine: object) -> Client:
    if isinstance(engine, str):
        return Server(engine)
    if isinstance(engine, Server):
        return engine
    return Actor(engine) if is_actor(engine) else InProcess(engine)
