"""What the jobs need to know of vLLM."""

import os
import pickle
import tempfile
from pathlib import Path

import ray

RECIPE = ("README.md", "external_lib", "worker_extension_cls")
ARGUMENTS = "@rollout.name=vllm @rollout.dtype=float32 +@rollout.engine_kwargs.vllm.kv_cache_memory_bytes=16000000"
ENVIRONMENT = dict(VLLM_ALLOW_INSECURE_SERIALIZATION="1")  # For the functions that tests send to its workers.

# To its actor in a colocated update. Ours: the status, the label "incomplete", the step, the flush, and the new label.
OURS = "__ray_call__"
CALLS = [OURS, OURS, "wake_up", OURS, OURS, OURS, "set_global_steps", "wake_up"]


def is_paused(server):
    return server._submission_paused


def fail_the_next_flush(server):
    """Only ours, which is the one that resets running requests."""
    flush = server.engine.reset_prefix_cache

    async def fail(**options):
        if not options.get("reset_running_requests"):
            return await flush(**options)
        del server.engine.reset_prefix_cache
        return False

    server.engine.reset_prefix_cache = fail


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

        servers = replica.servers if replica.config.disaggregation.enabled else replica.servers[:1]
        ray.get([server.collective_rpc.remote(call) for server in servers], timeout=300)
        results = [pickle.loads(file.read_bytes()) for file in Path(folder).iterdir()]
    assert len(results) == replica.world_size
    return results
