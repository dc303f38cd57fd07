"""Runs the trainer and the engine as two groups of Ray actors, on a Ray cluster of its own on this host."""

import os
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ray
import torch.distributed as dist

from loop import generate, parser, train


class Rank:
    def free_address(self) -> str:
        host = ray.util.get_node_ip_address()
        with socket.create_server((host, 0)) as probe:
            return f"{host}:{probe.getsockname()[1]}"

    def join(self, address: str, rank: int, world_size: int) -> None:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world_size))
        dist.init_process_group("gloo", f"tcp://{address}", rank=rank, world_size=world_size)

    def train(self, name: str, address: str, steps: int) -> None:
        train(name, address, steps)

    def generate(self, name: str, address: str, steps: int) -> Iterator[str]:
        yield from generate(name, address, steps)


def start_job(ranks: int) -> list[Any]:
    # With no CPUs of their own, all five actors fit on a small machine.
    actors = [ray.remote(num_cpus=0)(Rank).remote() for _ in range(ranks)]
    address = ray.get(actors[0].free_address.remote())
    ray.get([actor.join.remote(address, rank, ranks) for rank, actor in enumerate(actors)])
    return actors


if __name__ == "__main__":
    arguments = parser(__doc__).parse_args()
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    ray.init("local", include_dashboard=False, runtime_env={"py_modules": [str(Path(__file__).with_name("loop.py"))]})
    trainers, engines = start_job(2), start_job(3)  # SmolLM2 has 3 KV heads.
    settings = arguments.model, ray.get(trainers[0].free_address.remote()), arguments.steps
    training = [actor.train.remote(*settings) for actor in trainers]
    generating = [actor.generate.remote(*settings) for actor in engines]
    # What an actor prints arrives late, and may be lost at shutdown.
    for lines in generating:
        for line in lines:
            print(ray.get(line), flush=True)
    ray.get(training)
    ray.shutdown()
