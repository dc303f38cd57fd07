"""Times `reshard convert` beside `cp` and the trainers' own tools. Needs 25 GB of disk, and 24 GiB of memory."""

import argparse
import json
import os
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

from measure import CONFIGS, HERE, RESHARD, print_head, print_row, run, torchrun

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


def compare(title: str, kind: str, model: Path, out: Path, warm: bool) -> None:
    commands = tools(kind, model, out)
    seconds: dict[str, list[float]] = {name: [] for name in commands}
    peaks = dict.fromkeys(commands, 0.0)
    for _ in range(REPEATS):
        for name, command in commands.items():
            evict(model)
            if warm:
                run("find", model, "-type", "f", "-exec", "cksum", "{}", "+")
            start = time.perf_counter()
            peaks[name] = max(peaks[name], run(*command).peak_mib)
            os.sync()
            seconds[name].append(time.perf_counter() - start)
            shutil.rmtree(out) if out.is_dir() else out.unlink()
    floor = statistics.median(seconds["`cp`"])
    for name in commands:
        median = statistics.median(seconds[name])
        print_row(title, name, f"{median:.2f} s", f"{median / floor:.2f}", f"{peaks[name]:,.0f} MiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--warm", action="store_true", help="start with the checkpoint in the page cache")
    arguments = parser.parse_args()

    print_head("Checkpoint", "Tool", "Time", "Over `cp`", "Peak memory")
    for size in arguments.sizes:
        for kind, title in (("dcp", "DCP"), ("verl", "verl FSDP2")):
            with tempfile.TemporaryDirectory(dir=RESHARD.parent) as work:
                config, model = Path(work, "config.json"), Path(work, "model")
                config.write_text(json.dumps(json.loads((CONFIGS / "dense.json").read_text()) | SIZES[size]))
                torchrun(HERE / "save_checkpoint.py", config, kind, model)
                compare(f"{size}, {title}", kind, model, Path(work, "out"), arguments.warm)


if __name__ == "__main__":
    main()
