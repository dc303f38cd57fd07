"""Times two ways of doing an update in PyTorch, over Gloo, from FSDP2 shards to bf16 tensor-parallel shards.

Usage: torchrun --nproc-per-node 2 peers.py CONFIG [--master-dtype float32]

  bucketed  gathers every tensor whole, and hands them over 512 MiB at a time, as verl does
  direct    exchanges only the slices that are needed, in one message, by a plan made once

Neither pays for an engine's IPC handles or requests. Prints the median seconds of each, as JSON.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Shard

from shapes import Shape, shapes

GROUP_BYTES = 512 << 20
RUNS = 3


class Parameter(NamedTuple):
    shape: Shape
    master: DTensor
    engine: torch.Tensor

    def engine_part(self, rows: torch.Tensor, rank: int) -> torch.Tensor:
        axis = self.shape.engine_axis
        return rows if axis is None else rows.tensor_split(2, axis)[rank]


def bucketed(parameters: list[Parameter], rank: int) -> Callable[[], None]:
    groups: list[list[Parameter]] = []
    room = 0
    for parameter in parameters:
        if parameter.master.nbytes > room:
            groups.append([])
            room = GROUP_BYTES
        groups[-1].append(parameter)
        room -= parameter.master.nbytes

    def update() -> None:
        for group in groups:
            gathered = [parameter.master.full_tensor() for parameter in group]
            dist.gather_object([parameter.shape for parameter in group], None if rank else [None, None])
            for parameter, whole in zip(group, gathered, strict=True):
                parameter.engine.copy_(parameter.engine_part(whole, rank))

    return update


def direct(parameters: list[Parameter], rank: int) -> Callable[[], None]:
    other = 1 - rank
    kept, sent, received = [], [], []
    for parameter in parameters:
        rows = parameter.master.to_local()
        if parameter.shape.engine_axis == 0:
            kept.append((parameter.engine, rows))
            continue
        halves = parameter.engine.tensor_split(2)
        kept.append((halves[rank], parameter.engine_part(rows, rank)))
        sent.append(parameter.engine_part(rows, other))
        received.append(halves[other])

    def message(views: list[torch.Tensor]) -> tuple[torch.Tensor, list[torch.Tensor]]:
        counts = [view.numel() for view in views]
        flat = torch.zeros(sum(counts), dtype=torch.bfloat16)
        return flat, [place.view_as(view) for place, view in zip(flat.split(counts), views, strict=True)]

    outgoing, packed = message(sent)
    incoming, arrived = message(received)

    def update() -> None:
        for place, view in zip(packed, sent, strict=True):
            place.copy_(view)
        transfers = [dist.irecv(incoming, other), dist.isend(outgoing, other)]
        for target, view in kept:
            target.copy_(view)
        for transfer in transfers:
            assert transfer
            transfer.wait()
        for target, place in zip(received, arrived, strict=True):
            target.copy_(place)

    return update


def time_once(update: Callable[[], None]) -> float:
    dist.barrier()
    start = time.perf_counter()
    update()
    dist.barrier()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("config", type=Path)
    parser.add_argument("--master-dtype", choices=("bfloat16", "float32"), default="bfloat16")
    arguments = parser.parse_args()

    torch.set_num_threads(1)
    mesh = dist.init_device_mesh("cpu", (2,))
    rank = dist.get_rank()
    torch.manual_seed(rank)
    parameters = []
    for shape in shapes(json.loads(arguments.config.read_text())):
        rows = torch.rand(shape.sizes[0] // 2, *shape.sizes[1:], dtype=getattr(torch, arguments.master_dtype))
        served = [size // 2 if axis == shape.engine_axis else size for axis, size in enumerate(shape.sizes)]
        master = DTensor.from_local(rows, mesh, [Shard(0)])
        parameters.append(Parameter(shape, master, torch.empty(served, dtype=torch.bfloat16)))

    seconds, results = {}, []
    for method in (bucketed, direct):
        for parameter in parameters:
            parameter.engine.fill_(torch.nan)
        update = method(parameters, rank)
        update()
        seconds[method.__name__] = statistics.median(time_once(update) for _ in range(RUNS))
        results.append(torch.cat([parameter.engine.flatten() for parameter in parameters]))
    if not torch.equal(*results):
        raise SystemExit("the two methods do not agree")
    if rank == 0:
        print(json.dumps(seconds))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
