import contextlib
import json
import socket
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import torch

from reshard._engines import EngineWorker, WeightState, WorkerConfig
from reshard._errors import Failure, InputError, SystemError
from reshard.vllm import _releases
from reshard.vllm._draft import has_draft
from reshard.vllm._station import engine_worker_for, obstacle_of, warnings_of, weight_state_of, with_defaults


class WorkerExtension:
    """For vLLM's `worker_extension_cls`, alone or as a base of your own. `Updater` calls it."""

    _reshard_worker: EngineWorker | None = None
    _reshard_label = "default"  # The version of the weights, for a vLLM that keeps none.

    def reshard_receive(
        self,
        address: str,
        replica: int = 0,
        level: int = 3,
        check: bool = False,
        timeout: float = WorkerConfig.timeout,
        world_size: int | None = None,
        token: str | None = None,
    ) -> int:
        """For a caller that pauses and flushes the engine itself: takes one update from the Sender at `address`, and
        returns its version. The connection is kept while the arguments stay the same."""
        settings = WorkerConfig(address, replica, level, check, timeout, world_size, token=token)
        with _writing(self):
            return _connected(self, settings).receive()

    def reshard_close(self) -> None:
        """Frees the connection and its memory."""
        if self._reshard_worker is not None:
            self._reshard_worker.close()
        self._reshard_worker = None

    def _reshard_step(self, step: str, argument: str = "") -> dict[str, Any]:
        """For `Updater`. It never raises: after an exception, vLLM leaves the other workers' replies unread, and would
        take them for the replies to its next call."""
        reply: dict[str, Any] = {"failure": None, "is_torn": True, "warnings": []}
        try:
            holding = _holding(self)
            try:
                reply["warnings"] = [] if step == "close" else warnings_of(self)
                reply |= _take_step(self, step, argument) or {}
            finally:
                reply["is_torn"] = holding.is_torn
        except Exception as error:
            reply["failure"] = list(Failure.of(error))
        return reply


def _take_step(worker: Any, step: str, argument: str) -> dict[str, Any] | None:
    if step == "look":
        return _look(worker)
    if step == "audit":
        return _audit(worker)
    if step == "label":
        worker._reshard_label = argument or worker._reshard_label
        return {"label": worker._reshard_label}
    if step == "listen":
        _connected(worker, WorkerConfig(**json.loads(argument))).listen()
    elif step == "receive":
        with _writing(worker):
            _connected(worker, WorkerConfig(**json.loads(argument))).receive()
    elif step == "swap":
        with _writing(worker):
            _station(worker).swap(int(argument))
    elif step == "forget":
        _holding(worker).note_loss()
    elif step == "close":
        if worker._reshard_worker and worker._reshard_worker.settings.connection == argument:
            worker.reshard_close()
    else:
        raise InputError(f"the worker knows no step {step!r}; do both sides have the same release of reshard?")
    return None


def _look(worker: Any) -> dict[str, Any]:
    is_asleep, is_dropped = _releases.sleep_of(worker) or (True, True)
    holding, station = _holding(worker), worker._reshard_worker
    return {
        "host": socket.gethostname(),
        "connection": station.settings.connection if station else "",
        "obstacle": obstacle_of(worker),
        "has_draft": has_draft(worker.vllm_config),
        "lends_memory": _releases.lends_memory(worker),
        "is_asleep": is_asleep,
        # Memory that sleeps cannot be read. If it has a copy, the sink will look at it once it is back.
        "has_weights": not is_dropped if is_asleep else holding.has_weights(worker.model_runner.get_model()),
    }


def _audit(worker: Any) -> dict[str, Any]:
    try:
        return {"audit": asdict(_station(worker).audit())}
    except SystemError:
        _releases.set_incomplete(worker, True)
        raise


def _holding(worker: Any) -> WeightState:
    holding = weight_state_of(worker)
    holding.is_torn |= _releases.is_incomplete(worker)  # Perhaps by one of vLLM's own updates.
    return holding


@contextlib.contextmanager
def _writing(worker: Any) -> Iterator[None]:
    """What vLLM does around its own updates."""
    holding = _holding(worker)
    _releases.set_incomplete(worker, True)
    try:
        with _releases.loan(worker) or contextlib.nullcontext():
            yield
            holding.is_torn = True  # The old weights are gone, so there is no going back to them.
            _releases.tell_runner(worker)
        holding.is_torn = False
    finally:
        _releases.set_incomplete(worker, holding.is_torn)
        torch.cuda.empty_cache()  # The scratch memory of repacking.


def _connected(worker: Any, settings: WorkerConfig) -> EngineWorker:
    if worker._reshard_worker is None or worker._reshard_worker.settings != with_defaults(settings):
        worker.reshard_close()
        worker._reshard_worker = engine_worker_for(worker, settings)
    return _station(worker)


def _station(worker: Any) -> EngineWorker:
    station: EngineWorker | None = worker._reshard_worker
    if station is None:
        raise InputError("this vLLM worker is not connected; was it started anew?")
    return station
