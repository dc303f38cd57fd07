"""Level 3, inside each of SGLang's ranks."""

import logging
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import asdict
from typing import Any

import torch
import torch.distributed as dist

from reshard._engines import EngineWorker
from reshard._errors import Failure, InputError
from reshard._utils.deadline import in_background
from reshard.sglang._messages import Outcome, Request
from reshard.sglang._model import ModelSink

_log = logging.getLogger("reshard")


class _Rank:
    """What lasts from one update to the next. A rank is a process with one model, so there is one of these."""

    def __init__(self) -> None:
        self._sink: ModelSink | None = None
        self._station: EngineWorker | None = None
        self._started: dict[str, Future[None]] = {}

    def serve(self, model: torch.nn.Module, request: Request, wait: bool) -> None:
        if not wait:
            self._started = {request.key: in_background(lambda: self._answer(model, request), daemon=True)}
        elif request.key in self._started:
            self._started.pop(request.key).result()
        else:
            self._answer(model, request)

    def _answer(self, model: torch.nn.Module, request: Request) -> None:
        settings, station, sink = request.settings, self._station, self._sink
        connects = request.step in ("receive", "listen") and (station is None or station.settings != settings)
        if sink is None or sink.model is not model or connects:
            if station is not None:
                station.close()
            self._station = None
            self._sink = sink = ModelSink(model, check=settings.check, bracketed=request.bracketed)
        failure = audit = None
        try:
            with sink.updating():
                audit = self._take_step(sink, request)
        except Exception as error:
            _log.error("The step %s failed: %s", request.step, error)
            failure = Failure.of(error)
        Outcome(sink.untouched, failure, audit).post(request, dist.get_rank())

    def _take_step(self, sink: ModelSink, request: Request) -> dict[str, Any] | None:
        if request.forget:
            sink.note_loss()
        if self._station is None:
            if request.step not in ("receive", "listen"):
                raise InputError("this rank of SGLang is not connected; was it started anew?")
            self._station = EngineWorker(sink, request.settings, dist.get_rank(), dist.get_world_size())
        if request.step == "audit":
            return asdict(self._station.audit())
        if request.step == "swap":
            self._station.swap(request.version)
        elif request.step == "listen":
            self._station.listen()
        else:
            self._station.receive()
        return None


_rank = _Rank()


def load_weights(model: torch.nn.Module, named_tensors: Sequence[tuple[str, torch.Tensor]]) -> None:
    """For SGLang to call, once --custom-weight-loader names it. It never raises, which would kill the server."""
    try:
        _rank.serve(model, *Request.decode(named_tensors[0][0]))
    except Exception:
        _log.exception("Could not carry out or answer a request. Only reshard.sglang.Updater should send them.")
