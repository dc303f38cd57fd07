"""Times an update of CUDA tensors through the Python package, against PyTorch's `copy_` for each tensor."""

import argparse
import json
import statistics
import sys
import time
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


def compare(config: Path, updates: int) -> None:
    model = list(shapes(json.loads(config.read_text())))
    sources = [values(shape, number).to("cuda") for number, shape in enumerate(model)]
    targets = [torch.zeros_like(source) for source in sources]
    trainer, engine = (tree(zip((shape.name for shape in model), side, strict=True)) for side in (sources, targets))

    with reshard.Sender(trainer, "127.0.0.1:0") as sender, reshard.Receiver(engine, sender.address):
        ours = median_seconds(sender.send, updates)
        report = sender.send(updates + 1)
    if not all(map(torch.equal, sources, targets)):
        raise SystemExit("the engine does not have the trainer's weights")
    each = median_seconds(lambda _: list(map(torch.Tensor.copy_, targets, sources)), updates)
    times = (f"{seconds * 1e3:.2f} ms" for seconds in (ours, report.stream, each))
    print_row(f"`{config.stem}`", str(len(model)), *times, f"{each / ours:.1f}", f"{each / report.stream:.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", nargs="*", type=Path, default=[CONFIGS / "moe.json"])
    parser.add_argument("--updates", type=int, default=15)
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        print("SKIPPED: PyTorch finds no GPU.")
        sys.exit(SKIPPED)
    print_head("Config", "Tensors", "`send`", "Of which streaming", "`copy_`", "Times `send`", "Times streaming")
    for config in arguments.configs:
        compare(config, arguments.updates)
    print(f"\nOn {torch.cuda.get_device_name()}. The target on `moe` is 10 times.")


if __name__ == "__main__":
    main()
