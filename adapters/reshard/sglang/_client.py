"""SGLang's EngineClient. _server and _engine have its routes for each place where an engine can live."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from reshard import Error, Group, InputError, Options, SystemError
from reshard._control import EngineClient, EngineStatus
from reshard._control.actors import is_actor
from reshard._control.client import INCOMPLETE
from reshard._engines import WeightState
from reshard._engines.protocol import WorkerReply, WorkerRequest, first_failure
from reshard._errors import needs_whole_model
from reshard._utils.cuda import gpu_at
from reshard._utils.overflow import check_all_fit
from reshard.sglang._arguments import ARGUMENTS, LOADER, dtype_of, quantization_of, unreported, why_no_shards
from reshard.sglang._engine import ActorRoutes, LocalRoutes
from reshard.sglang._loader_call import LoaderCall
from reshard.sglang._releases import Features
from reshard.sglang._routes import Routes
from reshard.sglang._server import Server, ServerRoutes
from reshard.sglang._whole.checkpoint import is_quantized, read_settings
from reshard.sglang._whole.payloads import Bucket
from reshard.sglang._whole.repacking import refuse_repacking


@dataclass
class _History:
    """What this process has done to an engine. It outlasts a SglangClient, as level 1 makes one for each update."""

    version: str | None = None  # The last that it wrote.
    woken: set[str] = field(default_factory=set)  # By an update that has yet to succeed on all engines.


_histories: defaultdict[str, _History] = defaultdict(_History)


def routes_of(engine: object) -> Routes:
    if isinstance(engine, str | Server):
        return ServerRoutes(Server(engine) if isinstance(engine, str) else engine)
    return ActorRoutes(engine) if is_actor(engine) else LocalRoutes(engine)


class SglangClient(EngineClient):
    def __init__(self, routes: Routes, options: Options, *, cuda_ipc: bool = False) -> None:
        self.is_asleep = False  # As the user says. SGLang does not.
        self.coming_version: str | None = None
        self._routes, self._options, self._cuda_ipc = routes, options, cuda_ipc
        self._gpu = gpu_at(torch.device(options.device or "cuda")) if cuda_ipc else None
        self._history = _histories[routes.identity]
        self._is_cache_asleep = False
        self._is_paused = False  # By us.
        self._is_in_session = False  # Between SGLang's begin_weight_update and end_weight_update.
        self._is_written = False  # Past our workers: by whole tensors, or in the session of a trainer that has died.
        self._dtype: torch.dtype | None = None  # Of its weights, once it is known to take whole tensors.
        self._left: Collection[str] = ()  # The parts of its model that whole tensors leave unchanged.
        self._read_arguments()

    def __str__(self) -> str:
        return str(self._routes)

    def status(self, last_version: str | None) -> EngineStatus:
        version = str(self._call("model_info").get("weight_version"))
        if version != last_version:
            self._read_arguments()
            self._is_paused = False
        self._is_in_session = self._is_written = False
        if version not in (INCOMPLETE, self.coming_version):  # Then this is no repetition.
            self.forget_wakings()
        tells_of_pause = self._features.tells_of_pause
        is_paused = not self._routes.is_ready(self._options.timeout) if tells_of_pause else self._is_paused
        # A server can be started with any version, so only one that this process has set shows that dummies are gone.
        is_dummy = self._started_empty and self._history.version != version
        return EngineStatus(
            version,
            WeightState.ABSENT if self.is_asleep or is_dummy else WeightState.VALID,
            is_serving=not (self.is_asleep or is_paused),
            is_local=self._is_local,
            unsupported_reason=self.unsupported_reason,
        )

    def pause(self) -> None:
        self._call("pause_generation", mode="abort")
        self._is_paused = True

    def wake_weights(self) -> bool:
        if not self.is_asleep:
            return True
        self.is_asleep, self._is_cache_asleep = False, True
        self._wake("weights")
        return False

    def call_workers(self, request: WorkerRequest, *, is_serving: bool) -> list[WorkerReply]:
        if request.step in ("receive", "swap"):
            return self._call_loader(request)
        # SGLang calls a loader only within an update. Requests in flight wait for this one, and keep their caches.
        # A server that does not tell of a pause may be in the user's, so there an audit waits for them to end instead.
        holds = is_serving and (self._features.tells_of_pause or request.step != "audit")
        if holds:
            self._call("pause_generation", mode="in_place")
        replies: list[WorkerReply] = []
        try:
            replies = self._call_loader(request)
        finally:
            is_whole, failure = self.abort(was_paused=True), first_failure(replies)
            is_damaged = request.step == "audit" and failure and failure.kind == SystemError.__name__
            if holds and is_whole and not is_damaged:
                self._call("continue_generation")
        return replies if is_whole else [replace(reply, has_written=True) for reply in replies]

    def post_process(self) -> None:
        was_in_session, self._is_in_session = self._is_in_session, False
        if was_in_session and self._features.has_sessions:
            self._call("end_weight_update")
        self._is_written, self._history.version = False, self.coming_version

    def flush(self) -> None:
        self._call("flush_cache")

    def set_version(self, version: str) -> None:
        self._call("update_weight_version", new_version=version, abort_all_requests=False)

    def wake_cache(self) -> None:
        if self._is_cache_asleep:
            self._wake("kv_cache", "cuda_graph")
            self._is_cache_asleep = False

    def resume(self) -> None:
        self._call("continue_generation")
        self._is_paused = False

    def abort(self, *, was_paused: bool) -> bool:
        """Ends the session that is open. If that is a dead trainer's, the weights are incomplete."""
        is_ours, self._is_in_session = self._is_in_session, False
        if was_paused and self._features.has_sessions and (is_ours or not self._is_written):
            try:
                self._call("end_weight_update")
                self._is_written |= not is_ours
            except Error as error:
                self._is_written |= "no weight-update session" not in str(error)
        return not (was_paused and self._is_written)

    def disconnect(self) -> None:
        self.bucket.free()  # Its workers hear of it from the Sender.

    def needs_this_thread(self) -> bool:
        return self._routes.needs_this_thread()

    def forget_wakings(self) -> None:
        """For when no update that has woken it will be repeated."""
        self._history.woken.clear()

    # Whole tensors, for SGLang's own loader.

    def check_takes_whole_tensors(self, checkpoint: str | Path | None) -> None:
        path = checkpoint or self.model_path
        self._dtype = dtype_of(self._arguments.get("dtype"), read_settings(self.model_path) or read_settings(path))
        if not (quantization := quantization_of(self._arguments)) or (was_quantized := is_quantized(path)):
            has_sessions, is_partial = self._features.has_sessions, bool(self._options.only or self._left)
            refuse_repacking(str(self), self._arguments, path, has_sessions=has_sessions, is_partial=is_partial)
            return
        if was_quantized is None:
            raise InputError(
                f"{self} is quantized to {quantization}, and would die of whole tensors unless its checkpoint is "
                f"too, but {path} has no readable config.json here: name a copy with checkpoint=, or use level=3"
            )
        raise InputError(
            f"{self} quantized its weights to {quantization} after loading them, and its loader would die "
            "of whole tensors: use sharded updates (level=3)"
        )

    def leave_unchanged(self, parts: Collection[str], checkpoint: str | Path | None) -> None:
        """Learns that updates send nothing for these parts of its model, and raises if it cannot take such updates."""
        self._left = parts
        if parts:
            self.check_takes_whole_tensors(checkpoint)

    def refuse_subset(self) -> None:
        """For an engine with no weights. None of our sinks sees its loader, so any `only` must be taken for partial."""
        if self._left:
            raise needs_whole_model(str(self), self._left)
        if self._options.only is not None:
            raise InputError(
                f"{self} has no version, as it slept, started with dummy weights or was left incomplete: it needs the "
                "whole model, and not only some tensors"
            )

    def load(self, tensors: Group | Sequence[tuple[str, torch.Tensor]]) -> None:
        check_all_fit(tensors, self._dtype)
        payloads = self.bucket.payloads(tensors if isinstance(tensors, Group) else self.bucket.pack(tensors))
        if not self._open_session():
            self.refuse_subset()
        self._is_written = True
        self._update(payloads, "flattened_bucket", self._options.timeout)
        if self.bucket.gpu is not None:
            self.bucket.free()

    def _read_arguments(self) -> None:
        # Only these are kept, since some releases put their API keys among the rest.
        info, routes, timeout = self._call("server_info"), self._routes, self._options.timeout
        if "tp_size" not in info:
            raise InputError(f"{self} does not describe itself as an SGLang server does; is it a router?")
        stages: int = info.get("pp_size") or 1
        self._ranks: int = info["tp_size"] * stages
        self.model_path: str = info["model_path"]
        self._arguments = {name: info[name] for name in ARGUMENTS if name in info}
        self._started_empty = info.get("load_format") == "dummy"
        self._features = Features.of(str(info.get("version")), lambda route: routes.has(route, timeout))
        why = why_no_shards(info) or unreported(info)
        self.unsupported_reason = why and f"{self} {why}"
        # These ranks see a request only once others have answered it, so its answer must not wait for them.
        self._is_staggered = stages > 1 or bool(info.get("enable_dp_attention_local_control_broadcast"))
        if info.get("dp_size", 1) > 1 and not info.get("enable_dp_attention"):
            raise InputError(f"{self} has --dp-size {info['dp_size']} and so takes no tensors: run separate servers")

        on_one_host = info.get("nnodes", 1) == 1 and not info.get("use_ray")
        self._is_local = on_one_host and routes.shares_memory(timeout)
        shared = self._is_local and self._options.transport != "network"
        if self._cuda_ipc and not (shared and info.get("device") == "cuda" and self._gpu is not None):
            raise InputError(
                f"cuda_ipc needs {self} on this host's GPUs, a GPU in this process, and a transport other than network"
            )
        # A pipeline answers when its first stage has read a group, and the others may yet have to.
        self.bucket = Bucket(self._ranks, shared=shared, reused=stages == 1, gpu=self._gpu)

    def _open_session(self) -> bool:
        """Returns False if a trainer has died in the middle of one.

        A write must follow, since the end of a session spoils a packed layer that was not loaded.
        """
        was_closed = True
        if self._features.has_sessions and not self._is_in_session:
            try:
                self._call("begin_weight_update")
            except SystemError as error:
                if "already open" not in str(error):
                    raise
                was_closed, self._is_written = False, True
                self._call("end_weight_update")
                self._call("begin_weight_update")
        self._is_in_session = True
        return was_closed

    def _call_loader(self, request: WorkerRequest) -> list[WorkerReply]:
        forget = not self._open_session() or request.forget
        call = LoaderCall(replace(request, forget=forget), in_session=self._features.has_sessions)
        for wait in (False, True) if self._is_staggered else (True,):
            # The workers' own deadlines are to run out first, as their errors say more.
            self._update([call.payload(wait)] * self._ranks, LOADER, 4 * self._options.timeout)
        return call.replies(self._ranks)

    def _wake(self, *tags: str) -> None:
        if self._features.can_wake_twice or not self._history.woken.issuperset(tags):
            self._call("resume_memory_occupation", tags=list(tags))
            self._history.woken.update(tags)

    def _update(self, payloads: list[bytes], load_format: str, seconds: float) -> None:
        fields = {"serialized_named_tensors": payloads, "load_format": load_format, "flush_cache": False}
        self._routes.call("update_weights_from_tensor", seconds, **fields)

    def _call(self, route: str, **fields: Any) -> dict[str, Any]:
        return self._routes.call(route, self._options.timeout, **fields)
