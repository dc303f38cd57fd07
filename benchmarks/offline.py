"""Times `reshard convert` beside `cp` and the trainers' own tools. Needs 25 GB of disk, and 24 GiB of memory."""

import argparse
import itertools
import json
import os
import shutil
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from measure import CONFIGS, HERE, RESHARD, Run, print_head, print_row, run, torchrun

# Changes to the `dense` config.
SIZES = {
    "1 GB": {},
    "10 GB": {"hidden_size": 3584, "intermediate_size": 18944, "num_attention_heads": 28, "num_hidden_layers": 19},
}
REPEATS = 3


def tools(kind: str, model: Path, out: Path) -> dict[str, list[object]]:
    commands: dict[str, list[object]] = {
        "`cp`": ["cp", "-r", "--reflink=never", model, out],
        "`convert --to hf`": [RESHARD, "convert", model, "--to", "hf", "-o", out],
        "`convert --to vllm:tp=2`": [RESHARD, "convert", model, "--to", "vllm:tp=2", "-o", out],
    }
    python = [sys.executable, "-m"]
    if kind == "dcp":
        module = "torch.distributed.checkpoint.format_utils"
        commands["PyTorch's `dcp_to_torch`"] = [*python, module, "dcp_to_torch", model, out]
    else:
        merge = ["merge", "--backend", "fsdp", "--local_dir", model, "--target_dir", out]
        commands["verl's `model_merger`"] = [*python, "verl.model_merger", *merge]
    return commands


def evict(folder: Path) -> None:
    """Drops a folder's files from the page cache, so that every tool starts alike."""
    os.sync()
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def time_once(command: list[object], model: Path, out: Path, cached: bool) -> Run:
    evict(model)
    if cached:
        run("find", model, "-type", "f", "-exec", "cksum", "{}", "+")
    start = time.perf_counter()
    done = run(*command)
    os.sync()
    seconds = time.perf_counter() - start
    shutil.rmtree(out) if out.is_dir() else out.unlink()
    return replace(done, seconds=seconds)


def compare(title: str, kind: str, model: Path, out: Path) -> None:
    commands = tools(kind, model, out)
    runs: dict[tuple[str, bool], list[Run]] = defaultdict(list)
    for repeat, cached, (name, command) in itertools.product(range(REPEATS), (False, True), commands.items()):
        # The tools in Python take too long to repeat.
        if repeat == 0 or command[0] != sys.executable:
            runs[name, cached].append(time_once(command, model, out, cached))

    seconds = {key: statistics.median(one.seconds for one in runs[key]) for key in runs}
    for name in commands:
        times = [f"{seconds[name, c]:.2f} s ({seconds[name, c] / seconds['`cp`', c]:.2f})" for c in (False, True)]
        peak = max(one.peak_mib for one in runs[name, False] + runs[name, True])
        print_row(title, name, *times, f"{peak:,.0f} MiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    arguments = parser.parse_args()

    print_head("Checkpoint", "Tool", "From disk (over `cp`)", "From the page cache", "Peak memory")
    for size in arguments.sizes:
        for kind, title in (("dcp", "DCP"), ("verl", "verl FSDP2")):
            with tempfile.TemporaryDirectory(dir=RESHARD.parent) as work:
                config, model = Path(work, "config.json"), Path(work, "model")
                config.write_text(json.dumps(json.loads((CONFIGS / "dense.json").read_text()) | SIZES[size]))
                torchrun(HERE / "save_checkpoint.py", config, kind, model)
                compare(f"{size}, {title}", kind, model, Path(work, "out"))


if __name__ == "__main__":
    main()
