"""Level 3, inside each of SGLang's ranks."""

import logging
from collections.abc import Sequence
from concurrent.futures import Future

import torch
import torch.distributed as dist

from reshard._options import Options
from reshard._patience import in_background
from reshard._receiver import Receiver
from reshard._trainer_ranks import Failure
from reshard.sglang._messages import Outcome, Request
from reshard.sglang._model import ModelSink

_log = logging.getLogger("reshard")


class _Rank:
    """What lasts from one update to the next. A rank is a process with one model, so there is one of these."""

    def __init__(self) -> None:
        self._connection: tuple[Request, ModelSink, Receiver] | None = None
        self._started: dict[str, Future[None]] = {}

    def serve(self, model: torch.nn.Module, request: Request, wait: bool) -> None:
        if not wait:
            self._started = {request.update: in_background(lambda: self._receive(model, request), daemon=True)}
        elif request.update in self._started:
            self._started.pop(request.update).result()
        else:
            self._receive(model, request)

    def _receive(self, model: torch.nn.Module, request: Request) -> None:
        rank, ranks = dist.get_rank(), dist.get_world_size()
        if self._connection is None or self._connection[0] != request or self._connection[1].model is not model:
            if self._connection is not None:
                self._connection[2].close()
            sink = ModelSink(model, check=request.check, bracketed=request.bracketed)
            options = Options(timeout=request.timeout, threads=request.threads)
            receiver = Receiver(
                sink, request.address, rank=rank, world_size=ranks, replica=request.replica, options=options
            )
            self._connection = (request, sink, receiver)
        _, sink, receiver = self._connection
        failure = None
        try:
            with sink.updating():
                receiver.receive()
        except Exception as error:
            _log.error("The update failed: %s", error)
            failure = Failure.of(error)
        Outcome(bool(failure) and sink.untouched, failure).post(request, rank)


_rank = _Rank()


def load_weights(model: torch.nn.Module, named_tensors: Sequence[tuple[str, torch.Tensor]]) -> None:
    """For SGLang to call, once --custom-weight-loader names it. It never raises, which would kill the server."""
    try:
        _rank.serve(model, *Request.decode(named_tensors[0][0]))
    except Exception:
        _log.exception("Could not carry out or answer a request. Only reshard.sglang.Updater should send them.")
