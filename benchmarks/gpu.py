"""Times the live update on one GPU, against the driver's copy from device to device."""

import argparse
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from measure import CONFIGS, RESHARD, print_head, print_row

SKIPPED = 77
# A config, whether trainer and engine are two processes, further options, and the share of the copy's speed aimed at.
CASES: list[tuple[str, bool, list[str], str]] = [
    ("dense", False, [], "85%"),
    ("dense", False, ["--no-digest"], ""),
    ("dense", False, ["--master-dtype", "fp32"], ""),
    ("moe", False, [], "70%"),
    ("moe", False, ["--no-digest"], ""),
    ("dense", True, [], "40%"),
    ("dense", True, ["--free-device-memory"], ""),
    ("moe", True, [], ""),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--configs", type=Path, default=CONFIGS, help="the folder with dense.json and moe.json")
    parser.add_argument("--program", type=Path, default=RESHARD)
    arguments = parser.parse_args()
    mpirun = os.environ.get("RESHARD_MPIEXEC", shutil.which("mpirun"))
    os.environ.update(OMPI_ALLOW_RUN_AS_ROOT="1", OMPI_ALLOW_RUN_AS_ROOT_CONFIRM="1")
    driver = json.loads(subprocess.check_output([arguments.program, "doctor", "--json"]))["cuda"]
    if not driver["works"]:
        print(f"SKIPPED: there is no GPU: {driver['detail']}")
        sys.exit(SKIPPED)

    print_head("Config", "Processes", "Options", "Update", "Copy", "Share of its speed", "Target", "GPU memory")
    copies: dict[str, float] = {}
    for name, is_separate, options, target in CASES:
        if is_separate and not mpirun:
            print_row(f"`{name}`", "2", " ".join(options), "SKIPPED: there is no MPI", "", "", target, "")
            continue
        command = [str(arguments.program), "bench", str(arguments.configs / f"{name}.json")]
        command += ["--from", "fsdp2:shard=2", "--to", "vllm:tp=2"]
        command += ["--device", "cuda:0", "--updates", "9", "--json", *options]
        if is_separate and mpirun:
            command = [mpirun, "--oversubscribe", "-n", "2", *command, "--placement", "separate"]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode != 0 or "reshard: warning" in done.stderr:
            sys.exit(f"{' '.join(command)} failed, or went by another way than was to be timed:\n{done.stderr}")
        figures = json.loads(done.stdout)
        # Two processes take turns at the GPU, which would flatter them; so they are held to the copy of one.
        copy = copies[name] if is_separate else figures["floor_seconds"]
        copies.setdefault(name, copy)
        print_row(
            f"`{name}`",
            str(figures["processes"]),
            " ".join(options),
            f"{figures['seconds'] * 1e3:.2f} ms",
            f"{copy * 1e3:.2f} ms",
            f"{copy / figures['seconds']:.0%}",
            target,
            f"{figures['device_bytes'] / 2**20:.0f} MiB",
        )
    print(f"\nOn {figures['device']}")


if __name__ == "__main__":
    main()
