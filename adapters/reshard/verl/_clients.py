"""The EngineClients of verl's replicas.

verl's own calls pause, wake and resume a replica, since its server actors keep a state of their own. The rest goes to
the engine's own client.
"""

import asyncio
import contextlib
import socket
from abc import abstractmethod
from collections.abc import Awaitable
from typing import Any, NamedTuple, Protocol

from ray.exceptions import RayError

from reshard import Error
from reshard._control import EngineClient, EngineStatus
from reshard._control.actors import error_from_ray, results_of
from reshard._control.client import INCOMPLETE, naming_timeout
from reshard._engines import WeightState, WorkerReply, WorkerRequest
from reshard._rendezvous.address import Address
from reshard.sglang._client import SglangClient, routes_of
from reshard.sglang._server import Server
from reshard.verl._levels import is_written_by_verl
from reshard.verl._patches import patch_sglang_server
from reshard.verl._settings import Settings, engine_arguments
from reshard.vllm._llm import ActorClient


class VerlClient(EngineClient):
    def __init__(self, number: int, config: Any, settings: Settings, level: int) -> None:
        """`config` is verl's for the rollout."""
        self.global_steps: int | None = None  # Of the coming update.
        self.engine: EngineClient | None = None  # It is None if verl writes the weights.
        self._number, self._config, self._settings, self._level = number, config, settings, level
        self._is_vllm, self._cuda_ipc = config.name == "vllm", False
        self._servers: list[Any] = []  # verl's actors, one for each host.

    def __str__(self) -> str:
        return f"replica {self._number}"

    def status(self, last_version: str | None) -> EngineStatus:
        servers = self._find_servers()
        if is_new := servers != self._servers:
            self._connect(servers)
            self._servers = servers
        if self.engine is None:
            self._call("get_server_address")  # Ray tells of a death, where verl's requests would only retry.
            return EngineStatus(last_version or "", WeightState.VALID, is_serving=True, has_lost_connection=is_new)
        status = self.engine.status(last_version)
        return status._replace(has_lost_connection=is_new or status.has_lost_connection)

    def call_workers(self, request: WorkerRequest, *, is_serving: bool) -> list[WorkerReply]:
        assert self.engine is not None
        return self.engine.call_workers(request, is_serving=is_serving)

    def post_process(self) -> None:
        if self.engine is not None:
            self.engine.post_process()

    def flush(self) -> None:
        if self.engine is not None:
            self.engine.flush()
        elif self._is_vllm:  # verl has flushed, but does not look whether that worked.
            for server in self._servers if self._config.disaggregation.enabled else self._servers[:1]:
                ActorClient(server, "abort", self._settings.timeout).flush()

    def set_version(self, version: str) -> None:
        if self.engine is not None:
            self.engine.set_version(version)
        if version != INCOMPLETE and self.global_steps is not None:
            self._call("set_global_steps", self.global_steps)

    def abort(self, *, was_paused: bool) -> bool:
        """verl gives each response the step of its weights, so only an update that succeeds resumes a replica."""
        if self.engine is not None:
            self.engine.abort(was_paused=was_paused)
        return not was_paused

    def disconnect(self) -> None:
        if self.engine is not None:
            self.engine.disconnect()

    @abstractmethod
    def _find_servers(self) -> list[Any]: ...

    def _connect(self, servers: list[Any]) -> None:
        server = servers[0]
        if not self._is_vllm:
            self._wait("a first call", [one.__ray_call__.remote(patch_sglang_server) for one in servers])
        if is_written_by_verl(self._level, self._config):
            self.engine = None
        elif self._is_vllm:
            self.engine = ActorClient(server, "abort", self._settings.timeout)
        else:
            routes = routes_of(self._sglang_at(server))
            self.engine = SglangClient(routes, self._settings.options, cuda_ipc=self._cuda_ipc)

    def _sglang_at(self, server: Any) -> Server:
        [(host, port)] = self._wait("get_server_address", [server.get_server_address.remote()])
        keys = {name: engine_arguments(self._config).get(name) for name in ("api_key", "admin_api_key")}
        return Server(f"http://{Address(host, port)}", **keys)

    def _call(self, method: str, *arguments: Any) -> None:
        """On each server. Each has an engine if prefill and decode are separate, and otherwise only the first."""
        self._wait(method, [getattr(server, method).remote(*arguments) for server in self._servers])

    def _wait(self, call: str, tasks: list[Any], timeouts: int = 1) -> list[Any]:
        seconds = timeouts * self._settings.timeout
        with naming_timeout(self, call, seconds):
            return results_of(tasks, "its actor", seconds)


class Adapter(Protocol):
    """verl's rollout adapter, on the trainer rank that talks to a colocated replica."""

    async def find_server(self) -> Any: ...

    async def wake(self, tag: str) -> None: ...


class ColocatedClient(VerlClient):
    """verl has stopped its requests before the update, and lets them in again itself. So only a failure pauses it."""

    def __init__(self, adapter: Adapter, number: int, config: Any, settings: Settings, level: int) -> None:
        super().__init__(number, config, settings, level)
        self._adapter, self._cuda_ipc = adapter, settings.cuda_ipc
        self._is_paused = False

    def status(self, last_version: str | None) -> EngineStatus:
        return super().status(last_version)._replace(is_serving=False, is_local=True)

    def pause(self) -> None:
        pass

    def wake_weights(self) -> bool:
        self._await("wake_up", self._adapter.wake("weights"))
        return not self._config.free_cache_engine

    def wake_cache(self) -> None:
        self._await("wake_up", self._adapter.wake("kv_cache"))

    def resume(self) -> None:
        if self._is_paused:
            self._call("resume_generation")
            self._is_paused = False

    def abort(self, *, was_paused: bool) -> bool:
        self._is_paused = True
        self._wait("abort_all_requests", [server.abort_all_requests.remote() for server in self._find_servers()])
        return super().abort(was_paused=True)

    def _find_servers(self) -> list[Any]:
        return [self._await("get_server_address", self._adapter.find_server())]

    def _await(self, call: str, work: Awaitable[Any]) -> Any:
        async def in_time() -> Any:
            try:
                return await asyncio.wait_for(work, self._settings.timeout)
            except asyncio.TimeoutError:
                raise TimeoutError from None
            except RayError as error:
                raise error_from_ray(error, "its actor") from error

        with naming_timeout(self, call, self._settings.timeout):
            return asyncio.run(in_time())


class StandaloneReplica(NamedTuple):
    """What verl's manager knows of one."""

    number: int
    servers: list[Any]
    helpers: list[Any]  # verl's checkpoint-engine workers, one beside each rank of the engine.


class StandaloneClient(VerlClient):
    """Whole tensors for verl's adapter, or for SGLang's loader, need the engine's own host. So its helpers get them."""

    def __init__(self, replica: StandaloneReplica, config: Any, settings: Settings, level: int) -> None:
        super().__init__(replica.number, config, settings, level)
        self._replica = replica
        self._uses_helpers = level < (2 if self._is_vllm else 3)
        self._is_local = False

    def status(self, last_version: str | None) -> EngineStatus:
        if self._uses_helpers or not self._servers:
            hosts = [helper.__ray_call__.remote(lambda _: socket.gethostname()) for helper in self._replica.helpers]
            self._is_local = set(self._wait("a call to its helpers", hosts)) == {socket.gethostname()}
        status = super().status(last_version)._replace(is_local=self._is_local)
        return status._replace(unsupported_reason=None) if self._uses_helpers else status

    def pause(self) -> None:
        self._call("abort_all_requests")

    def wake_weights(self) -> bool:
        """They do not sleep. But verl makes room for the update, and vLLM frees its KV cache only along with them."""
        if self._is_vllm:
            self._wait("wait_for_requests_to_drain", [self._servers[0].wait_for_requests_to_drain.remote()])
        self._call("release_kv_cache")
        return not (self._is_vllm and self._config.free_cache_engine)

    def call_workers(self, request: WorkerRequest, *, is_serving: bool) -> list[WorkerReply]:
        if not self._uses_helpers:
            return super().call_workers(request, is_serving=is_serving)
        # The helpers' own deadlines are to run out first, as their errors say more.
        helpers = self._replica.helpers
        if self.engine is None:
            self._call_helpers("expect", request.config)
            self._wait("update_weights", [helper.update_weights.remote() for helper in helpers], timeouts=4)
        else:
            call = "receive_for_sglang", request.config, self._sglang_at(self._servers[0])
            self._wait("update_weights", [helpers[0].execute_checkpoint_engine.remote(*call)], timeouts=4)
        return []

    def wake_cache(self) -> None:
        self._call("resume_kv_cache")

    def resume(self) -> None:
        self._call("resume_generation")

    def disconnect(self) -> None:
        super().disconnect()
        if self._uses_helpers:
            with contextlib.suppress(Error):
                self._call_helpers("disconnect")

    def _find_servers(self) -> list[Any]:
        return self._replica.servers

    def _call_helpers(self, method: str, *arguments: Any) -> None:
        helpers = self._replica.helpers
        self._wait(method, [helper.execute_checkpoint_engine.remote(method, *arguments) for helper in helpers])
