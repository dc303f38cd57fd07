"""Updates the weights of an unpatched SGLang. A trainer that talks to it over HTTP need not have SGLang installed."""

from reshard._report import EngineReport
from reshard.sglang._arguments import LOADER
from reshard.sglang._server import Server
from reshard.sglang._updater import Updater, update_weights
from reshard.sglang._whole.groups import get_named_tensor_buckets
from reshard.sglang._worker import load_weights

__all__ = ["LOADER", "EngineReport", "Server", "Updater", "get_named_tensor_buckets", "load_weights", "update_weights"]
