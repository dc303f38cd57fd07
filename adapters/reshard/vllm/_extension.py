import json
import socket
from dataclasses import asdict
from typing import Any

from reshard._errors import InputError
from reshard._tracing import Holding, Settings, Station
from reshard._trainer_ranks import Failure
from reshard.vllm._station import station_for


class WorkerExtension:
    """For vLLM's `worker_extension_cls`, alone or as a base of your own. `Updater` calls it."""

    _reshard_station: Station | None = None

    def reshard_receive(
        self,
        address: str,
        replica: int = 0,
        level: int = 3,
        check: bool = False,
        timeout: float = Settings.timeout,
        world_size: int | None = None,
        token: str | None = None,
    ) -> int:
        """For a caller that pauses and flushes the engine itself: takes one update from the Sender at `address`, and
        returns its version. The connection is kept while the arguments stay the same."""
        settings = Settings(address, replica, level, check, timeout, world_size, token=token)
        version = _connected(self, settings).receive()
        _tell_runner(self)
        return version

    def reshard_close(self) -> None:
        """Frees the connection and its memory."""
        if self._reshard_station is not None:
            self._reshard_station.close()
        self._reshard_station = None

    def _reshard_step(self, step: str, argument: str = "") -> dict[str, Any]:
        """For `Updater`. It never raises: after an exception, vLLM leaves the other workers' replies unread, and would
        take them for the replies to its next call."""
        reply: dict[str, Any] = {"failure": None, "is_torn": True}
        try:
            holding = _holding(self)
            try:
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
        return {"audit": asdict(_station(worker).audit())}
    if step == "listen":
        _connected(worker, Settings(**json.loads(argument))).listen()
    elif step == "receive":
        _connected(worker, Settings(**json.loads(argument))).receive()
        _tell_runner(worker)
    elif step == "swap":
        _station(worker).swap(int(argument))
        _tell_runner(worker)
    elif step == "forget":
        _holding(worker).note_loss()
    elif step == "close":
        if worker._reshard_station and worker._reshard_station.settings.connection == argument:
            worker.reshard_close()
    else:
        raise InputError(f"the worker knows no step {step!r}; do both sides have the same release of reshard?")
    return None


def _look(worker: Any) -> dict[str, Any]:
    is_asleep, is_dropped = _sleep_of(worker)
    holding, station = _holding(worker), worker._reshard_station
    return {
        "host": socket.gethostname(),
        "connection": station.settings.connection if station else "",
        "is_asleep": is_asleep,
        # Memory that sleeps cannot be read. If it has a copy, the sink will look at it once it is back.
        "has_weights": not is_dropped if is_asleep else holding.has_weights(worker.model_runner.get_model()),
    }


def _sleep_of(worker: Any) -> tuple[bool, bool]:
    """Whether the weights sleep, and whether any has no copy on the host. vLLM's API tells neither from a pause."""
    if (backend := getattr(worker, "_sleep_mode_backend", None)) is None:  # It has never slept.
        return False, False
    try:
        allocations = backend._get_allocator().pointer_to_data.values()
    except AttributeError:  # A backend of another kind.
        return True, True
    asleep = [one for one in allocations if one.tag == "weights" and one.is_asleep]
    return bool(asleep), any(one.cpu_backup_tensor is None for one in asleep)


def _holding(worker: Any) -> Holding:
    has_slept = getattr(worker, "_sleep_mode_backend", None) is not None
    is_loaded = not has_slept and worker.vllm_config.load_config.load_format != "dummy"
    return Holding.of(worker.model_runner.get_model(), is_loaded)


def _connected(worker: Any, settings: Settings) -> Station:
    if worker._reshard_station is None or worker._reshard_station.settings != settings:
        worker.reshard_close()
        _holding(worker)  # The sink cannot tell whether the worker has slept.
        model = worker.model_runner.get_model()
        worker._reshard_station = station_for(model, worker.vllm_config, worker.device, settings)
    return _station(worker)


def _station(worker: Any) -> Station:
    station: Station | None = worker._reshard_station
    if station is None:
        raise InputError("this vLLM worker is not connected; was it started anew?")
    return station


def _tell_runner(worker: Any) -> None:
    try:
        worker.model_runner.on_target_weights_replaced()
    except BaseException:
        _holding(worker).is_torn = True  # The old weights are gone, so there is no going back to them.
        raise
