"""Times verl's update of a colocated vLLM, inside a real `main_ppo`: sharded, by whole tensors, and by verl's own path.

It runs in the stack verl-vllm of tools/test-stacks, and starts the job as the tests there do.
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import ray
import transformers
from safetensors.torch import save_file

import inside
import main_ppo
import on_vllm
import tiny
from measure import CONFIGS, native, print_head, print_row
from package_job import values
from shapes import shapes

METHODS = {"3": "Sharded", "2": "Whole tensors", "verl": "verl"}
MOST_UPDATES = 15
ARGUMENTS = """
    @rollout.dtype=bfloat16 @actor.fsdp_config.model_dtype=bf16 @rollout.tensor_model_parallel_size=2
    @rollout.free_cache_engine=false @rollout.checkpoint_engine.update_weights_bucket_megabytes=512
"""


def save_model(config: Path, folder: Path) -> None:
    transformers.AutoTokenizer.from_pretrained(tiny.SMOLLM2).save_pretrained(folder)
    (folder / "config.json").write_text(config.read_text())
    tensors = {shape.name: values(shape, number) for number, shape in enumerate(shapes(json.loads(config.read_text())))}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def use_verls_adapter(worker: Any) -> None:
    from verl.workers.rollout.vllm_rollout import ServerAdapter

    ours = worker.rollout
    worker.rollout = ServerAdapter(ours.config, ours.model_config, ours.device_mesh)


def blank(model: Any) -> None:
    """So that a method cannot pass for right by what the last one wrote."""
    for parameter in model.parameters():
        parameter.data.zero_()


def await_start(trainer: Any) -> None:
    """verl does not wait for its load balancer, whose imports would take a core from whichever method comes first."""
    ray.get(trainer.llm_server_manager.global_load_balancer.__ray_ready__.remote())


def time_updates(trainer: Any, method: str, seconds: float) -> list[float]:
    """The first also connects."""
    inside.configure_reshard(trainer, **({} if method == "verl" else {"level": int(method)}))
    if method == "verl":
        inside.on_trainer_ranks(trainer, use_verls_adapter)
    inside.on_engine_ranks(trainer, 0, blank)
    times: list[float] = []
    while len(times) < 4 or (len(times) <= MOST_UPDATES and sum(times[1:]) < seconds):
        start = time.perf_counter()
        trainer.checkpoint_manager.update_weights(len(times))
        times.append(time.perf_counter() - start)
    wrong = on_vllm.differences(trainer.checkpoint_manager.replicas[0], trainer.config.actor_rollout_ref.model.path)
    assert not wrong, f"{METHODS[method]} leaves {wrong[:3]} other than a fresh load"
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--config", default="dense")
    parser.add_argument("--seconds", type=float, default=4, help="for each method's updates, of which 3 to 15 count")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    arguments = parser.parse_args()
    config = CONFIGS / f"{arguments.config}.json"

    with tempfile.TemporaryDirectory() as scratch:
        save_model(config, model := Path(scratch, "model"))
        words = main_ppo.recipe(*on_vllm.RECIPE), on_vllm.ARGUMENTS, main_ppo.FSDP2, ARGUMENTS
        with main_ppo.start(model, *words, environment=on_vllm.ENVIRONMENT) as job:
            next(job.updates())  # It stays there, and never trains.
            job.run(await_start)
            times = {method: job.run(time_updates, method, arguments.seconds) for method in arguments.methods}
            floor = native(config, 2, "--from", "fsdp2:shard=2", "--to", "vllm:tp=2")["floor_seconds"]

    medians = {method: statistics.median(runs[1:]) for method, runs in times.items()}
    print_head(f"`{arguments.config}`", "Update (runs)", "Against verl", f"Over floor ({floor:.3f} s)", "First")
    for method, median in medians.items():
        against = f"{medians['verl'] / median:.1f}x" if "verl" in medians else ""
        first, *runs = times[method]
        print_row(METHODS[method], f"{median:.3f} s ({len(runs)})", against, f"{median / floor:.1f}", f"{first:.1f} s")


if __name__ == "__main__":
    main()
