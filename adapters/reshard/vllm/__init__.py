"""Updates the weights of an unpatched vLLM. A trainer that talks to it over HTTP need not have vLLM installed."""

import contextlib

from reshard._report import EngineReport
from reshard.vllm._updater import Requests, Updater
from reshard.vllm._worker import WorkerExtension

__all__ = ["EngineReport", "Requests", "Updater", "WorkerExtension"]


def _register() -> None:
    """Adds the weight-transfer backend "reshard". vLLM calls this by itself, as a plug-in."""
    from vllm.distributed.weight_transfer import WeightTransferEngineFactory

    with contextlib.suppress(ValueError):  # It is there already.
        WeightTransferEngineFactory.register_engine("reshard", "reshard.vllm._backend", "Backend")
