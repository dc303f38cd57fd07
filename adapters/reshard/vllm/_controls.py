"""The calls that an update makes, on a vllm.LLM and on a server."""

import http.client
import json
from typing import Any, Protocol
from urllib.parse import urlsplit

from reshard._errors import InputError, PeerError, SystemError

STEP = "_reshard_step"  # The method of WorkerExtension.


class Controls(Protocol):
    def call_workers(self, step: str, argument: str) -> list[Any]: ...
    def world_size(self) -> int: ...
    def is_sleeping(self) -> bool: ...
    def wake_weights(self) -> None: ...
    def pause(self, mode: str) -> None: ...
    def flush(self) -> bool: ...
    def version(self) -> str: ...
    def set_version(self, version: str) -> None: ...
    def resume(self) -> None: ...


class Local:
    def __init__(self, llm: Any) -> None:
        if not hasattr(llm, "llm_engine"):
            raise InputError(f"an engine is a vllm.LLM or the URL of a server, not a {type(llm).__name__}")
        if llm.llm_engine.vllm_config.parallel_config.distributed_executor_backend == "external_launcher":
            raise InputError(
                "an Updater cannot drive the executor external_launcher; call reshard_receive on each rank"
            )
        self._llm = llm

    def __str__(self) -> str:
        return "the vllm.LLM"

    def call_workers(self, step: str, argument: str) -> list[Any]:
        return list(self._llm.collective_rpc(STEP, args=(step, argument)))

    def world_size(self) -> int:
        return int(self._llm.get_world_size())

    def is_sleeping(self) -> bool:
        return bool(self._llm.llm_engine.is_sleeping())

    def wake_weights(self) -> None:
        self._llm.wake_up(["weights"])

    def pause(self, mode: str) -> None:
        self._llm.sleep(level=0, mode=mode)

    def flush(self) -> bool:
        self._llm.llm_engine.reset_encoder_cache()
        return bool(self._llm.reset_prefix_cache(reset_running_requests=True, reset_connector=True))

    def version(self) -> str:
        return str(self._llm.get_weight_version())

    def set_version(self, version: str) -> None:
        self._llm.update_weight_version(version)

    def resume(self) -> None:
        self._llm.wake_up()


class Remote:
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
        self._parts, self._timeout = parts._replace(path=parts.path.rstrip("/")), timeout

    def __str__(self) -> str:
        return f"vLLM at {self._parts.geturl()}"

    def call_workers(self, step: str, argument: str) -> list[Any]:
        phases = 8 if step in ("receive", "listen") else 1  # Each may take the whole timeout.
        body = {"method": STEP, "args": [step, argument]}
        return list(self._request("POST", "collective_rpc", body, phases)["results"])

    def world_size(self) -> int:
        return int(self._request("GET", "get_world_size")["world_size"])

    def is_sleeping(self) -> bool:
        return bool(self._request("GET", "is_sleeping")["is_sleeping"])

    def wake_weights(self) -> None:
        self._request("POST", "wake_up?tags=weights")

    def pause(self, mode: str) -> None:
        self._request("POST", f"pause?mode={mode}&clear_cache=false")

    def flush(self) -> bool:
        self._request("POST", "reset_encoder_cache")
        reply = self._request("POST", "reset_prefix_cache?reset_running_requests=true&reset_external=true")
        return bool(reply["success"])

    def version(self) -> str:
        return str(self._request("GET", "weight_info")["weight_version"])

    def set_version(self, version: str) -> None:
        self._request("POST", "update_weight_version", {"new_version": version})

    def resume(self) -> None:
        self._request("POST", "wake_up")
        self._request("POST", "resume")

    def _request(self, verb: str, route: str, body: dict[str, Any] | None = None, phases: int = 1) -> Any:
        parts, name = self._parts, route.partition("?")[0]
        kind = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
        connection = kind(parts.netloc, timeout=self._timeout * phases)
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
