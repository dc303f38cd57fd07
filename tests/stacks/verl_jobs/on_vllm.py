"""What the jobs need to know of vLLM."""

import os
import pickle
import tempfile
from pathlib import Path

import ray

RECIPE = ("README.md", "external_lib", "worker_extension_cls")
ARGUMENTS = "@rollout.name=vllm @rollout.dtype=float32 +@rollout.engine_kwargs.vllm.kv_cache_memory_bytes=16000000"
ENVIRONMENT = dict(VLLM_ALLOW_INSECURE_SERIALIZATION="1")  # For the functions that tests send to its workers.


def on_ranks(replica, function, *arguments):
    return _on_workers(replica, lambda worker: function(worker.model_runner.get_model(), *arguments))


def differences(replica, folder):
    def compare(worker):
        from vllm_updater.probe import Probe

        return Probe.differences_from(worker, str(folder))

    return sorted({name for names in _on_workers(replica, compare) for name in names})


def _on_workers(replica, function):
    """verl's server drops the results, so they go through files."""
    with tempfile.TemporaryDirectory() as folder:

        def call(worker):
            Path(folder, str(os.getpid())).write_bytes(pickle.dumps(function(worker)))

        ray.get(replica.server_handle.collective_rpc.remote(call), timeout=300)
        results = [pickle.loads(file.read_bytes()) for file in Path(folder).iterdir()]
    assert len(results) == replica.world_size
    return results
