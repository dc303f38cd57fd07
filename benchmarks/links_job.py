"""Times updates between hosts through the Python package, over TCP. links.py runs it, one process on each host."""

import argparse
import json
import os
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

import reshard
from package_job import change, check, make_engine, make_trainer
from shapes import Shape, shapes

UPDATES = 3
SHARE_CHANGED = 0.01
ANY_PORT = f"{os.environ['MASTER_ADDR']}:0"


def measure(update: Callable[[int], object], before: Callable[[int], None] = lambda _: None) -> float:
    """The median from barrier to barrier. The first update, which connects, is left out."""
    seconds = []
    for version in range(UPDATES + 1):
        before(version)
        dist.barrier()
        start = time.perf_counter()
        update(version)
        dist.barrier()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[1:])


def colocated(model: list[Shape]) -> float:
    rank, options = dist.get_rank(), reshard.Options(transport="network")
    engine = make_engine(model, rank, 2)
    sender = reshard.Sender(make_trainer("fsdp2", model), ANY_PORT, options=options)
    with sender, reshard.Receiver(engine, sender.address, rank=rank, world_size=2):
        seconds = measure(sender.send)
    check(engine, model, rank, 2)
    return seconds


def separate(model: list[Shape], delta: bool = False, fan_out: bool = False) -> float:
    """Host 0 has the trainer, and each other host a replica. Those keep a trainer too, to check against."""
    rank, replicas = dist.get_rank(), dist.get_world_size() - 1
    options = reshard.Options(transport="network", delta=delta, fan_out=fan_out)
    trainer = make_trainer("plain", model)
    step = partial(change, trainer, SHARE_CHANGED)
    if rank == 0:
        with reshard.Sender(trainer, ANY_PORT, replicas=replicas, rank=0, world_size=1, options=options) as sender:
            dist.broadcast_object_list([sender.address], 0)
            return measure(sender.send, step)
    engine, address = make_engine(model, 0, 1), [""]
    dist.broadcast_object_list(address, 0)
    with reshard.Receiver(engine, address[0], replica=rank - 1, options=options) as receiver:
        seconds = measure(lambda _: receiver.receive(), step)
    for name, wanted in trainer.named_parameters():
        if not torch.equal(engine.get_parameter(name).view(torch.int16), wanted.view(torch.int16)):
            raise SystemExit(f"{name} is wrong on host {rank}")
    return seconds


def broadcast(model: list[Shape]) -> float:
    """PyTorch's, of the whole model as one tensor that is already packed."""
    flat = torch.ones(sum(torch.Size(shape.sizes).numel() for shape in model), dtype=torch.bfloat16)
    return measure(lambda _: dist.broadcast(flat, 0))


METHODS: dict[str, Callable[[list[Shape]], float]] = {
    "colocated": colocated,
    "dense": separate,
    "delta": partial(separate, delta=True),
    "fan_out": partial(separate, fan_out=True),
    "broadcast": broadcast,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path)
    parser.add_argument("methods", nargs="+", choices=METHODS)
    arguments = parser.parse_args()
    model = list(shapes(json.loads(arguments.config.read_text())))
    dist.init_process_group("gloo")
    print(json.dumps({method: METHODS[method](model) for method in arguments.methods}))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
