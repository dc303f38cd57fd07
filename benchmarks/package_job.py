"""Times updates through the Python package. package.py runs it under torchrun, on two processes."""

import argparse
import json
import statistics
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard

import reshard
from shapes import Shape, shapes

UPDATES = 15


def values(shape: Shape, number: int) -> torch.Tensor:
    """Different for each tensor and position, and quick to make. None is a NaN."""
    rows, columns = (1, *shape.sizes)[-2:]
    mixed = (torch.arange(rows) * 7919 + number).short()[:, None] + torch.arange(columns).short()
    return mixed.bitwise_and_(0x3FFF).view(torch.bfloat16).view(shape.sizes)


def tree(tensors: Iterable[tuple[str, torch.Tensor]]) -> Any:
    root = torch.nn.Module()
    for name, tensor in tensors:
        module = root
        *path, key = name.split(".")
        for step in path:
            if step not in module._modules:
                module.add_module(step, torch.nn.Module())
            module = module.get_submodule(step)
        module.register_parameter(key, torch.nn.Parameter(tensor))
    return root


def make_trainer(kind: str, model: list[Shape]) -> torch.nn.Module:
    root = tree((shape.name, values(shape, number)) for number, shape in enumerate(model))
    layers = root.model.layers
    if kind == "fsdp2":
        for module in (*layers.children(), root):
            fully_shard(module)
    elif kind.startswith("fsdp1"):
        settings: dict[str, Any] = {"device_id": torch.device("cpu"), "use_orig_params": kind == "fsdp1-orig"}
        for name, layer in list(layers.named_children()):
            layers.add_module(name, FullyShardedDataParallel(layer, **settings))
        root = FullyShardedDataParallel(root, **settings)
    return root  # type: ignore[no-any-return]


def change(module: torch.nn.Module, share: float, version: int) -> None:
    """Flips the last bit of each value with probability `share`, alike on every process."""
    random = torch.Generator().manual_seed(version)
    for parameter in module.parameters():
        bits = parameter.detach().view(torch.int16).view(-1)
        gaps = torch.empty(int(2 * share * len(bits)) + 64, dtype=torch.int64).geometric_(share, generator=random)
        places = gaps.cumsum(0) - 1
        bits[places[places < len(bits)]] ^= 1


def part(tensor: torch.Tensor, shape: Shape, rank: int, ranks: int) -> torch.Tensor:
    return tensor if shape.engine_axis is None else tensor.chunk(ranks, shape.engine_axis)[rank]


def make_engine(model: list[Shape], rank: int, ranks: int) -> torch.nn.Module:
    """A parameter for each tensor, cut as tensor parallelism cuts it."""
    mesh = init_device_mesh("cpu", (ranks,)) if ranks > 1 else None

    def parameter(shape: Shape) -> torch.Tensor:
        local = torch.zeros(part(torch.empty(shape.sizes, device="meta"), shape, rank, ranks).shape).bfloat16()
        placement = Replicate() if shape.engine_axis is None else Shard(shape.engine_axis)
        return DTensor.from_local(local, mesh, [placement], run_check=False) if mesh else local

    return tree((shape.name, parameter(shape)) for shape in model)  # type: ignore[no-any-return]


def check(engine: torch.nn.Module, model: list[Shape], rank: int, ranks: int) -> None:
    for number, shape in enumerate(model):
        got = engine.get_parameter(shape.name)
        wanted = part(values(shape, number), shape, rank, ranks)
        if not torch.equal(got._local_tensor if isinstance(got, DTensor) else got, wanted):
            raise SystemExit(f"{shape.name} is wrong on engine rank {rank}")


def measure(update: Callable[[int], reshard.Report]) -> dict[str, float]:
    connect = update(0).connect
    times = []
    for version in range(1, UPDATES + 1):
        dist.barrier()
        start = time.perf_counter()
        report = update(version)
        dist.barrier()
        times.append((time.perf_counter() - start, report.stream))
    return {
        "seconds": statistics.median(total for total, _ in times),
        "stream": statistics.median(stream for _, stream in times),
        "connect": connect,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path)
    parser.add_argument("trainer", choices=["fsdp2", "fsdp1", "fsdp1-orig", "separate"])
    arguments = parser.parse_args()
    model = list(shapes(json.loads(arguments.config.read_text())))
    dist.init_process_group("gloo")
    rank = dist.get_rank()

    if arguments.trainer != "separate":
        engine = make_engine(model, rank, 2)
        sender = reshard.Sender(make_trainer(arguments.trainer, model), "127.0.0.1:0")
        with sender, reshard.Receiver(engine, sender.address, rank=rank, world_size=2):
            figures = measure(sender.send)
        check(engine, model, rank, 2)
    elif rank == 0:
        with reshard.Sender(make_trainer("plain", model), "127.0.0.1:0", rank=0, world_size=1) as sender:
            dist.broadcast_object_list([sender.address], 0)
            figures = measure(sender.send)
    else:
        engine, address = make_engine(model, 0, 1), [""]
        dist.broadcast_object_list(address, 0)
        with reshard.Receiver(engine, address[0]) as receiver:
            figures = measure(lambda _: receiver.receive())
        check(engine, model, 0, 1)
    if rank == 0:
        print(json.dumps(figures | {"tensors": len(model)}))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
