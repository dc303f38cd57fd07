"""Times the live update on two processes, beside the copy floor and two methods in PyTorch."""

import argparse
import json
from pathlib import Path
from statistics import median

from measure import CONFIGS, HERE, RESHARD, print_head, print_row, run, torchrun

REPEATS = 3

# A title, a config, options of `reshard bench`, and options of the peers or None if they have no such case.
CASES: list[tuple[str, str, list[str], list[str] | None]] = [
    ("`dense`", "dense", [], []),
    ("`dense`, fp32 masters", "dense", ["--master-dtype", "fp32"], ["--master-dtype", "float32"]),
    ("`moe`", "moe", [], []),
    ("`dense`, separate", "dense", ["--placement", "separate"], None),
    ("`dense`, over MPI", "dense", ["--transport", "mpi"], None),
    ("`qwen3`, three shards to FP8", "qwen3", ["--from", "fsdp2:shard=3", "--dtype", "fp8-block"], None),
    ("`qwen3`, two shards to FP8", "qwen3", ["--dtype", "fp8-block"], None),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=Path, default=HERE / "peers.py", help="another script with that interface")
    peers = parser.parse_args().peers

    print_head(
        "Case",
        "Update",
        "Floor",
        "Over floor (range)",
        "`--no-digest`",
        "Digest adds",
        "`direct`",
        "`bucketed`",
        "Connect",
        "Working memory",
    )
    for title, name, options, peer_options in CASES:
        config = CONFIGS / f"{name}.json"
        trainer = [] if "--from" in options else ["--from", "fsdp2:shard=2"]
        command = ["mpirun", "-n", 2, RESHARD, "bench", config, *trainer, "--to", "vllm:tp=2"]
        runs, bare = [], []
        for _ in range(REPEATS):
            runs.append(json.loads(run(*command, *options, "--json").output))
            bare.append(json.loads(run(*command, *options, "--json", "--no-digest").output))
        added = median(one["seconds"] / other["seconds"] for one, other in zip(runs, bare, strict=True)) - 1
        runs.sort(key=lambda figures: figures["seconds"] / figures["floor_seconds"])
        ratios = [figures["seconds"] / figures["floor_seconds"] for figures in runs]
        ours = runs[REPEATS // 2]

        against = ["", ""]
        if peer_options is not None:
            theirs = json.loads(torchrun(peers, config, *peer_options).output)
            against = [f"{theirs[m]:.3g} s ({theirs[m] / ours['seconds']:.1f}x)" for m in ("direct", "bucketed")]
        print_row(
            title,
            f"{ours['seconds']:.4f} s",
            f"{ours['floor_seconds']:.4f} s",
            f"{ratios[REPEATS // 2]:.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})",
            f"{median(figures['seconds'] / figures['floor_seconds'] for figures in bare):.2f}",
            f"{added:.0%}",
            *against,
            f"{ours['plan_seconds']:.3f} s",
            f"{ours['working_bytes'] / 2**20:.1f} MiB",
        )


if __name__ == "__main__":
    main()
