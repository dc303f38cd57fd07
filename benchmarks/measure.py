"""Runs a command, and says what it took."""

import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
RESHARD = HERE.parent / "build/release/reshard"
CONFIGS = HERE / "configs"


@dataclass(frozen=True)
class Run:
    seconds: float
    peak_mib: float  # Resident, mapped files included, of the largest process.
    output: str


def run(*command: object) -> Run:
    words = [str(word) for word in command]
    with tempfile.TemporaryDirectory() as scratch:
        # A child of this process would count the interpreter's memory as its own, so a small program starts it.
        peak = Path(scratch, "peak")
        start = time.perf_counter()
        done = subprocess.run(
            ["time", "--format=%M", f"--output={peak}", *words],
            capture_output=True,
            text=True,
            env=os.environ | {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"},
        )
        seconds = time.perf_counter() - start
        if done.returncode != 0:
            sys.exit(f"{' '.join(words)} ended with status {done.returncode}:\n{done.stderr}")
        return Run(seconds, int(peak.read_text()) / 1024, done.stdout)


def native(config: Path, processes: int, *options: object) -> dict[str, float]:
    """`reshard bench`. It takes far longer to fill and check the weights than to move them, so the updates are few."""
    command = [RESHARD, "bench", config, *options, "--updates", 7, "--json"]
    return dict(json.loads(run("mpirun", "--oversubscribe", "-n", processes, *command).output))


def torchrun(script: Path, *arguments: object) -> Run:
    """Runs `script` on two processes."""
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    return run(sys.executable, *launch, script, *arguments)


def print_head(*titles: str) -> None:
    print()
    print_row(*titles)
    print_row(*["---"] * len(titles))


def print_row(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)
