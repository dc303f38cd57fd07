"""Times updates of CUDA tensors through the Python package: against PyTorch's `copy_` for each tensor, and across CUDA
IPC against one copy from device to device."""

import argparse
import json
import statistics
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import torch

import reshard
from measure import CONFIGS, print_head, print_row
from package_job import tree, values
from shapes import shapes

SKIPPED = 77


def median_seconds(update: Callable[[int], object], updates: int) -> float:
    """The first is left out: it connects, or warms up."""
    times = []
    for version in range(updates + 1):
        start = time.perf_counter()
        update(version)
        torch.cuda.current_stream().synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def weights(config: Path) -> dict[str, torch.Tensor]:
    model = shapes(json.loads(config.read_text()))
    return {shape.name: values(shape, number).to("cuda") for number, shape in enumerate(model)}


def blank(sources: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {name: torch.zeros_like(source) for name, source in sources.items()}


def check(targets: dict[str, torch.Tensor], sources: dict[str, torch.Tensor]) -> None:
    if not all(map(torch.equal, targets.values(), sources.values())):
        raise SystemExit("the engine does not have the trainer's weights")


def time_sends(sender: reshard.Sender, updates: int) -> tuple[float, float]:
    """Of `send`, and of the streaming within it."""
    streaming: list[float] = []
    whole = median_seconds(lambda version: streaming.append(sender.send(version).stream), updates)
    return whole, statistics.median(streaming[1:])


def print_times(config: Path, tensors: int, ours: tuple[float, float], theirs: float, form: str) -> None:
    times = (f"{seconds * 1e3:.2f} ms" for seconds in (*ours, theirs))
    print_row(f"`{config.stem}`", str(tensors), *times, *(format(theirs / seconds, form) for seconds in ours))


def in_one_process(config: Path, updates: int) -> None:
    sources = weights(config)
    targets = blank(sources)
    sender = reshard.Sender(tree(sources.items()), "127.0.0.1:0")
    with sender, reshard.Receiver(tree(targets.items()), sender.address):
        ours = time_sends(sender, updates)
    check(targets, sources)
    each = median_seconds(lambda _: list(map(torch.Tensor.copy_, targets.values(), sources.values())), updates)
    print_head("Config", "Tensors", "`send`", "Of which streaming", "`copy_`", "Times `send`", "Times streaming")
    print_times(config, len(sources), ours, each, ".1f")


def across_ipc(config: Path, updates: int) -> None:
    sources = weights(config)
    flat = torch.zeros(2, sum(source.nbytes for source in sources.values()), dtype=torch.uint8, device="cuda")
    copy = median_seconds(lambda _: flat[0].copy_(flat[1]), updates)
    with reshard.Sender(tree(sources.items()), "127.0.0.1:0", options=reshard.Options(timeout=60)) as sender:
        with subprocess.Popen([sys.executable, *sys.argv, "--engine", sender.address]) as engine:
            ours = time_sends(sender, updates)
        if engine.returncode != 0:
            raise SystemExit("the engine has failed")
    print_head("Config", "Tensors", "`send`", "Of which streaming", "One copy", "Share, `send`", "Share, streaming")
    print_times(config, len(sources), ours, copy, ".0%")


def serve(config: Path, updates: int, address: str) -> None:
    wanted = weights(config)
    targets = blank(wanted)
    with reshard.Receiver(tree(targets.items()), address, options=reshard.Options(timeout=60)) as receiver:
        for _ in range(updates + 1):
            receiver.receive()
    check(targets, wanted)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--configs", type=Path, default=CONFIGS, help="the folder with dense.json and moe.json")
    parser.add_argument("--updates", type=int, default=15)
    parser.add_argument("--engine", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        print("SKIPPED: PyTorch finds no GPU.")
        sys.exit(SKIPPED)
    warnings.filterwarnings("error", ".*through host memory")  # That is not what is to be timed.
    if arguments.engine:
        return serve(arguments.configs / "dense.json", arguments.updates, arguments.engine)
    in_one_process(arguments.configs / "moe.json", arguments.updates)
    across_ipc(arguments.configs / "dense.json", arguments.updates)
    print(f"\nOn {torch.cuda.get_device_name()}. The targets are 10 times on `moe`, and 40% on `dense`.")


if __name__ == "__main__":
    main()
