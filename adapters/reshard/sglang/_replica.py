"""One SGLang engine, as the one process that drives it sees it."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from reshard import _control
from reshard._endpoints import Group
from reshard._engines import WorkerConfig, WorkerReply, WorkerRequest
from reshard._engines.protocol import Step
from reshard._errors import Error, InputError, SystemError
from reshard._options import Options
from reshard._report import Audit
from reshard._utils.cuda import gpu_at
from reshard._utils.overflow import check_all_fit
from reshard.sglang._arguments import LOADER, dtype_of, obstacle_to_shards, quantization_of, unreported
from reshard.sglang._clients import client_of
from reshard.sglang._loader_call import LoaderCall
from reshard.sglang._releases import Features
from reshard.sglang._whole.checkpoint import is_quantized, read_config, read_settings
from reshard.sglang._whole.payloads import Bucket


@dataclass
class _History:
    """What this process has done to an engine. It outlasts a Replica, as level 1 makes one for each update."""

    version: str | None = None  # The last that it set.
    woken: set[str] = field(default_factory=set)  # By an update that has yet to succeed on all engines.


_histories: defaultdict[str, _History] = defaultdict(_History)


class Replica(_control.Replica):
    def __init__(self, engine: object, options: Options | None = None, *, cuda_ipc: bool = False) -> None:
        super().__init__(options or Options())
        self._cuda_ipc = cuda_ipc
        self._gpu = gpu_at(torch.device(self.options.device or "cuda")) if cuda_ipc else None
        self._client = client_of(engine)
        self._history = _histories[self._client._identity()]
        self._asleep = False  # As the user says. SGLang does not.
        self._coming: str | None = None  # The version of this update.
        self._half_awake = False
        self._held = False  # We have paused it, and not resumed it since.
        self._begun = False
        self._called = False  # A loader has been, since `begin`.
        self._dtype: torch.dtype | None = None  # Of its weights, once it is known to take whole tensors.
        self._survey()

    def _survey(self) -> None:
        # Only these are kept, since some releases put their API keys among the rest.
        info, client, timeout = self._call("server_info"), self._client, self.options.timeout
        if "tp_size" not in info:
            raise InputError(f"{self} does not describe itself as an SGLang server does; is it a router?")
        self._stages: int = info.get("pp_size") or 1
        self.ranks: int = info["tp_size"] * self._stages
        self.model_path: str = info["model_path"]
        self._quantization = quantization_of(info)
        self._dtype_argument = info.get("dtype")
        self._started_empty = info.get("load_format") == "dummy"
        self._features = Features.of(str(info.get("version")), lambda route: client._has_route(route, timeout))
        self._obstacle = obstacle_to_shards(info) or unreported(info)
        # These ranks see a request only once others have answered it, so its answer must not wait for them.
        self._staggered = self._stages > 1 or bool(info.get("enable_dp_attention_local_control_broadcast"))
        if info.get("dp_size", 1) > 1 and not info.get("enable_dp_attention"):
            raise InputError(f"{self} has --dp-size {info['dp_size']} and so takes no tensors: run separate servers")

        on_one_host = info.get("nnodes", 1) == 1 and not info.get("use_ray")
        self.is_local = on_one_host and client._shares_memory(timeout)
        shared = self.is_local and self.options.transport != "network"
        if self._cuda_ipc and not (shared and info.get("device") == "cuda" and self._gpu is not None):
            raise InputError(
                f"cuda_ipc needs {self} on this host's GPUs, a GPU in this process, and a transport other than network"
            )
        # A pipeline answers when its first stage has read a group, and the others may yet have to.
        self.bucket = Bucket(self.ranks, shared=shared, reused=self._stages == 1, gpu=self._gpu)

    def __str__(self) -> str:
        return str(self._client)

    def why_no_shards(self) -> str | None:
        return self._obstacle and f"{self} {self._obstacle}"

    def config(self) -> str | None:
        return read_config(self.model_path)

    def check_takes_whole_tensors(self, checkpoint: str | Path | None) -> None:
        path = checkpoint or self.model_path
        self._dtype = dtype_of(self._dtype_argument, read_settings(self.model_path) or read_settings(path))
        if not self._quantization or (was_quantized := is_quantized(path)):
            return
        if was_quantized is None:
            raise InputError(
                f"{self} is quantized to {self._quantization}, and would die of whole tensors unless its checkpoint is "
                f"too, but {path} has no readable config.json here: name a copy with checkpoint=, or use level 3"
            )
        raise InputError(
            f"{self} quantized its weights to {self._quantization} after loading them, and its loader would die "
            "of whole tensors: use level 3"
        )

    def expect(self, asleep: bool = False, version: int | None = None) -> None:
        """On the user's thread, before other threads make calls."""
        self._client._check_thread()
        self._asleep, self._coming = asleep, str(version)

    def conclude(self) -> None:
        """All engines have succeeded, so no call will be repeated."""
        self._history.woken.clear()

    def receive(self, settings: WorkerConfig) -> None:
        self._ask("receive", settings)

    def listen(self, settings: WorkerConfig) -> None:
        with self._holding_still():
            self._ask("start_staging", settings)

    def swap(self, settings: WorkerConfig, version: int) -> None:
        self._ask("swap", settings, version)

    def audit(self, settings: WorkerConfig) -> list[Audit]:
        with self._holding_still():
            try:
                outcomes = self._ask("audit", settings, prefix=f"{self}: ")
            except SystemError:
                self.intact = False
                raise
        return [outcome.audit for outcome in outcomes if outcome.audit]

    def disconnect(self) -> None:
        self.bucket.free()  # Its ranks hear of it from the Sender.

    def begin(self) -> None:
        """Only when a write is sure to come: `end` must follow, which spoils a packed layer that was not loaded."""
        if self._begun:
            return
        try:
            if self._features.has_sessions:
                self._call("begin_weight_update")
        except SystemError as error:
            if "already open" not in str(error):
                raise
            self.intact = self.has_weights = False  # A trainer died in the middle of an update.
            self._call("end_weight_update")
            self._call("begin_weight_update")
        self._begun, self._called = True, False

    def end(self) -> None:
        """The engine post-processes its weights."""
        begun, self._begun = self._begun, False
        if begun and self._features.has_sessions:
            self._call("end_weight_update")

    def _abandon(self) -> None:
        """After a failure, ends the update that is open. If that is a dead trainer's, the weights are incomplete."""
        begun, self._begun = self._begun, False
        if not self._features.has_sessions or not (begun or self.intact):
            return
        try:
            self._call("end_weight_update")
            self.intact &= begun and self._called
        except Error as error:
            self.intact &= "no weight-update session" in str(error)

    def flush(self) -> None:
        self._call("flush_cache")

    def load(self, tensors: Group | Sequence[tuple[str, torch.Tensor]]) -> None:
        check_all_fit(tensors, self._dtype)
        payloads = self.bucket.payloads(tensors if isinstance(tensors, Group) else self.bucket.pack(tensors))
        self.begin()
        self.check_subset()
        self.intact = False
        self._update(payloads, "flattened_bucket")
        if self.bucket.gpu is not None:
            self.bucket.free()

    def _ask(self, step: Step, settings: WorkerConfig, version: int = 0, prefix: str = "") -> list[WorkerReply]:
        """Has our loader take a step on every rank. Raises what any of them raised."""
        if why := self.why_no_shards():
            raise InputError(why)  # SGLang dies of a loader that it does not know.
        self.begin()
        call = LoaderCall(WorkerRequest(step, settings, version, forget=self.must_forget), self._features.has_sessions)
        was_intact, self.intact = self.intact, False
        for wait in (False, True) if self._staggered else (True,):
            self._update([call.payload(wait)] * self.ranks, LOADER)
        outcomes = call.replies(self.ranks)
        self.intact = was_intact and not any(outcome.has_written for outcome in outcomes)
        for failure in filter(None, (outcome.failure for outcome in outcomes)):
            raise failure._replace(message=prefix + failure.message).error()
        return outcomes

    @contextlib.contextmanager
    def _holding_still(self) -> Iterator[None]:
        """SGLang calls a loader only within an update. Requests in flight wait for this one, and keep their caches."""
        start = time.perf_counter()
        if self.was_serving:
            self._call("pause_generation", mode="in_place")
        try:
            yield
            self.end()
        except Exception:
            self._abandon()
            raise
        finally:
            if self.was_serving and self.intact:
                self._call("continue_generation")
                self.paused_seconds += time.perf_counter() - start

    def _served_version(self) -> str:
        return str(self._call("model_info").get("weight_version"))

    def _serve_version(self, version: str) -> None:
        self._call("update_weight_version", new_version=version, abort_all_requests=False)

    def finish(self, version: int, resume: bool) -> None:
        super().finish(version, resume)
        self._history.version = str(version)

    def _look(self, changed: bool) -> None:
        if changed:
            self._survey()
        self._begun = False
        if self.intact and self._version != self._coming:  # Then this is no repetition.
            self._history.woken.clear()
        if self._features.tells_of_pause:
            is_paused = not self._client._is_ready(self.options.timeout)
        else:
            is_paused = self._held and not changed
        self.was_serving = self.intact and not (self._asleep or is_paused)
        # A server can be started with any version, so only one that this process has set shows that dummies are gone.
        is_dummy = self._started_empty and self._history.version != self._version
        self.has_weights = self.intact and not (self._asleep or is_dummy)

    def _pause(self) -> None:
        self._call("pause_generation", mode="abort")
        self._held = True

    def _wake_weights(self) -> None:
        if self._asleep:
            self.intact, self._asleep, self._half_awake = False, False, True
            self._wake("weights")

    def _wake_the_rest(self) -> None:
        if self._half_awake:
            self._wake("kv_cache", "cuda_graph")
            self._half_awake = False

    def _wake(self, *tags: str) -> None:
        if self._features.can_wake_twice or not self._history.woken.issuperset(tags):
            self._call("resume_memory_occupation", tags=list(tags))
            self._history.woken.update(tags)

    def _settle(self, resume: bool) -> None:
        self.end()
        if resume:
            self._wake_the_rest()
        self.flush()

    def _resume(self) -> None:
        self._wake_the_rest()
        self._call("continue_generation")
        self._held = False

    def _update(self, payloads: list[bytes], load_format: str) -> None:
        self._called = True
        # The ranks' own deadlines are to run out first, as their errors say more.
        self._client._call(
            "update_weights_from_tensor",
            4 * self.options.timeout if load_format == LOADER else self.options.timeout,
            serialized_named_tensors=payloads,
            load_format=load_format,
            flush_cache=False,
        )

    def _call(self, route: str, **fields: Any) -> dict[str, Any]:
        return self._client._call(route, self.options.timeout, **fields)
