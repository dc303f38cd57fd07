"""Runs a test's functions in SGLang's ranks, as a second custom weight loader."""

import pickle
import tempfile
import traceback
from pathlib import Path

import torch
import torch.distributed as dist

from reshard.sglang._client import routes_of
from reshard.sglang._whole.payloads import text_payload

LOADER = "sglang_updater.probe.serve"
SECONDS = 300


def on_ranks(engine, ranks, function, *arguments):
    """Returns `function(model, ...)` of each rank. `engine` is whatever an Updater takes."""
    from ray import cloudpickle

    routes = routes_of(engine)
    session = ["begin_weight_update", "end_weight_update"] * routes.has("begin_weight_update", SECONDS)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "call").write_bytes(cloudpickle.dumps((function, arguments)))
        fields = dict(serialized_named_tensors=[text_payload(folder)] * ranks, load_format=LOADER, flush_cache=False)
        for route in *session[:1], "update_weights_from_tensor", *session[1:]:
            routes.call(route, SECONDS, **({} if route in session else fields))
        outcomes = [pickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(ranks)]
    for _, error in outcomes:
        assert error is None, error
    return [result for result, _ in outcomes]


def differences(engine, ranks, folder):
    """The names of the tensors that are not as SGLang makes them when it starts from `folder`."""
    return sorted({name for names in on_ranks(engine, ranks, _compare, str(folder)) for name in names})


def serve(model, named_tensors):
    folder = Path(named_tensors[0][0])
    try:
        function, arguments = pickle.loads((folder / "call").read_bytes())
        outcome = function(model, *arguments), None
    except Exception:
        outcome = None, traceback.format_exc()
    (folder / str(dist.get_rank())).write_bytes(pickle.dumps(outcome))


def _compare(model, folder):
    live, fresh = _tensors_of(model), _tensors_of(_load(folder))
    tables = [name for name in fresh if name.endswith("cos_sin_cache")]
    assert tables
    for name in tables:  # The scheduler has added rows since loading.
        live[name] = live[name][: len(fresh[name])]
    return [name for name in live | fresh if not _is_same(live.get(name), fresh.get(name))]


def _load(folder):
    from sglang.srt.configs.device_config import DeviceConfig
    from sglang.srt.configs.load_config import LoadConfig
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.layers.rotary_embedding import factory
    from sglang.srt.model_loader import get_model

    factory._ROPE_DICT.clear()  # Or the two models would share their tables.
    config = ModelConfig(folder, dtype="float32")
    return get_model(model_config=config, load_config=LoadConfig(), device_config=DeviceConfig("cpu"))


def _tensors_of(model):
    """Parameters, buffers, and the plain attributes in which derived tensors are kept."""
    return {
        f"{prefix}.{name}": value.data
        for prefix, module in model.named_modules()
        for name, value in (module._parameters | module._buffers | vars(module)).items()
        if isinstance(value, torch.Tensor)
    }


def _is_same(one, other):
    if one is None or other is None or (one.dtype, one.shape) != (other.dtype, other.shape):
        return False
    return torch.equal(*(tensor.contiguous().view(-1).view(torch.uint8) for tensor in (one, other)))
