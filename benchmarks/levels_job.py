"""Two of verl's FSDP2 workers update an SGLang server with two ranks, by each method. levels.py runs it."""

import argparse
import asyncio
import inspect
import json
import os
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import verl_jobs  # type: ignore[import-not-found]

# isort: split
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from sglang.srt.utils import MultiprocessingSerializer
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.rollout.sglang_rollout.sglang_rollout import AsyncHttpServerAdapter, ServerAdapter

import actors  # type: ignore[import-not-found]
import jobs  # type: ignore[import-not-found]
import rollouts  # type: ignore[import-not-found]
from measure import native
from package_job import values
from reshard import Sending
from reshard._tracing import EngineSink
from reshard.sglang import Server
from reshard.sglang._replica import Replica
from reshard.verl._actor import Weights
from reshard.verl._sglang import SglangRollout
from shapes import shapes

RANKS = 2
MOST_UPDATES = 15
LEVELS = {"3": 3, "2": 2, "1": 1, "verl": None}
PHASES = {
    "gather": [(Weights, "__next__")],
    "load": [(AsyncHttpServerAdapter, "update_weights_from_tensor"), (Replica, "_update")],
    "end": [(AsyncHttpServerAdapter, "flush_cache"), (Replica, "begin"), (Replica, "end"), (Replica, "flush")],
}
REPORTED = ("prepare", "stream", "commit")

spent: Counter[str] = Counter()


def timed(function: Callable[..., Any], phase: str) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        start = time.perf_counter_ns()
        try:
            return function(*args, **kwargs)
        finally:
            spent[phase] += time.perf_counter_ns() - start

    async def wait(*args: Any, **kwargs: Any) -> Any:
        start = time.perf_counter_ns()
        result = await function(*args, **kwargs)
        spent[phase] += time.perf_counter_ns() - start
        return result

    return wait if inspect.iscoroutinefunction(function) else call


def watch() -> None:
    for phase, methods in PHASES.items():
        for owner, name in methods:
            setattr(owner, name, timed(getattr(owner, name), phase))

    def result(sending: Sending, original: Callable[[Sending], Any] = Sending.result) -> Any:
        report = original(sending)
        spent.update({phase: round(getattr(report, phase) * 1e9) for phase in REPORTED})
        return report

    mock.patch.object(Sending, "result", result).start()


def let_verls_path_run() -> None:
    """SGLang 1.0's `update_weights` takes its caller for an engine, and its handles are for CUDA tensors."""
    torch.multiprocessing.set_sharing_strategy("file_system")
    mock.patch("sglang.srt.utils.patch_torch.monkey_patch_torch_reductions").start()
    mock.patch("sglang.srt.weight_sync.utils.get_parallel", lambda: mock.Mock(pp_size=1)).start()
    AsyncHttpServerAdapter.serialize_tensors_per_rank = lambda _, tensors, load_format: [
        MultiprocessingSerializer.serialize(tensors) for _ in range(RANKS)
    ]


@contextmanager
def bracket(replica: Replica | None) -> Iterator[None]:
    """SGLang 1.0 takes tensors only between these two calls, which verl does not make."""
    if replica:
        replica.begin()
    yield
    if replica:
        replica.end()


async def update(worker: Any, replica: Replica | None) -> dict[str, float]:
    spent.clear()
    dist.barrier()
    start = time.perf_counter()
    with bracket(replica):
        await worker.update_weights(global_steps=1)
    dist.barrier()
    total = time.perf_counter() - start
    times = {phase: spent[phase] / 1e9 for phase in (*PHASES, *REPORTED)}
    return times | {"total": total, "rest": total - sum(times[phase] for phase in PHASES)}


def negate(worker: Any) -> None:
    for parameter in worker.actor.engine.module.parameters():
        parameter.data.neg_()


def agreed(value: Any) -> Any:
    box = [value]
    dist.broadcast_object_list(box, 0)
    return box[0]


def has_time_for_more(runs: list[dict[str, float]], deadline: float) -> bool:
    return len(runs) <= MOST_UPDATES and time.monotonic() + runs[-1]["total"] < deadline


async def train(config: Any, engine: Any, arguments: argparse.Namespace) -> dict[str, dict[str, float]]:
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", RAY_LOCAL_WORLD_SIZE=str(RANKS))
    let_verls_path_run()
    watch()
    worker = verl_jobs.start_trainer(config, "actor_rollout")
    is_first = dist.get_rank() == 0
    keys = {name: config.rollout.engine_kwargs.sglang[name] for name in ("api_key", "admin_api_key")}
    wanted = engine.fresh_load(config.model.path) if is_first else None

    def time_native() -> float:
        """Right beside our updates, as the speed of a shared machine drifts. All else sleeps meanwhile."""
        layouts = ["--from", "fsdp2:shard=2", "--to", "vllm:tp=2", "--master-dtype", arguments.master_dtype]
        run = native(arguments.config, 2 * RANKS, *layouts, "--placement", "separate") if is_first else None
        return float(agreed(run)["seconds"])

    results, methods = {}, arguments.methods
    for title in methods:
        level = config.rollout.checkpoint_engine.engine_kwargs.reshard.level = LEVELS[title]
        adapter = SglangRollout if level else ServerAdapter
        last = worker.rollout
        worker.rollout = adapter(omega_conf_to_dataclass(config.rollout), last.model_config, last.device_mesh)
        replica = Replica(Server(engine.running.url, **keys)) if is_first and not level else None

        runs = [await update(worker, replica)]
        natives = [time_native()] if level == 3 else []
        deadline = time.monotonic() + arguments.seconds
        while agreed(len(runs) == 1 or has_time_for_more(runs, deadline)):
            runs.append(await update(worker, replica))
        natives += [time_native()] if natives else []
        for got, fresh in zip(engine.tensors(), wanted, strict=True) if wanted else ():
            jobs.assert_same_bits(got, fresh)
        if title != methods[-1]:  # Spoil every weight, so that the next check cannot pass by accident.
            negate(worker)
            await update(worker, replica)
            negate(worker)
        counted = sorted(runs[1:], key=lambda times: times["total"])
        results[title] = counted[len(counted) // 2] | {"first": runs[0]["total"], "runs": len(counted)}
        results[title]["native"] = sum(natives) / 2
    return results


def note_tracing(path: Path) -> None:
    def describe(sink: EngineSink, offer: Any, original: Any = EngineSink.describe) -> Any:
        start = time.perf_counter()
        buffers = original(sink, offer)
        with path.open("a") as file:
            print(time.perf_counter() - start, file=file)
        return buffers

    mock.patch.object(EngineSink, "describe", describe).start()


def save_model(config: Path, folder: Path) -> int:
    folder.mkdir()
    (folder / "config.json").write_text(config.read_text())
    model = list(shapes(json.loads(config.read_text())))
    save_file({shape.name: values(shape, number) for number, shape in enumerate(model)}, folder / "model.safetensors")
    return len(model)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path)
    parser.add_argument("master_dtype")
    parser.add_argument("bucket_megabytes", type=int)
    parser.add_argument("seconds", type=float)
    parser.add_argument("methods", nargs="+", choices=LEVELS)
    arguments = parser.parse_args()
    torch.set_num_threads(1)

    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folder, tracing = scratch / "model", scratch / "tracing"
        tensors = save_model(arguments.config, folder)
        config = verl_jobs.configure(
            *verl_jobs.SMALL,
            *verl_jobs.PLUG_IN,
            *verl_jobs.SGLANG,
            verl_jobs.setting("level", 3),
            f"model.path={folder}",
            "actor.strategy=fsdp2",
            f"actor.fsdp_config.model_dtype={arguments.master_dtype}",
            "rollout.free_cache_engine=false",
            f"rollout.tensor_model_parallel_size={RANKS}",
            f"rollout.checkpoint_engine.update_weights_bucket_megabytes={arguments.bucket_megabytes}",
        )
        cluster = stack.enter_context(actors.Cluster())
        engine = rollouts.SglangReplica(cluster, 0, folder, config.rollout, before=lambda: note_tracing(tracing))
        job = jobs.Job(lambda _: asyncio.run(train(config, engine, arguments)), RANKS)
        methods = jobs.run(job, seconds=3600)[0][0]
        slowest = max(map(float, tracing.read_text().split())) if tracing.exists() else None
    print(json.dumps({"methods": methods, "tensors": tensors, "tracing": slowest}))


if __name__ == "__main__":
    main()
