"""Times the update through the Python package, between two runs of the same update by `reshard bench`."""

import argparse
import json
import statistics

from measure import CONFIGS, HERE, native, print_head, print_row, torchrun

# A title, and the options that make `reshard bench` do the same.
TRAINERS = {
    "fsdp2": ("FSDP2", ["--from", "fsdp2:shard=2", "--to", "vllm:tp=2"]),
    "fsdp1": ("FSDP1", ["--from", "fsdp1:shard=2", "--to", "vllm:tp=2"]),
    "fsdp1-orig": ("FSDP1, `use_orig_params`", ["--from", "fsdp1:shard=2", "--to", "vllm:tp=2"]),
    "separate": ("Separate", ["--from", "fsdp2", "--to", "vllm", "--placement", "separate"]),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--configs", nargs="+", default=["dense", "moe"])
    parser.add_argument("--trainers", nargs="+", default=list(TRAINERS), choices=TRAINERS)
    arguments = parser.parse_args()

    print_head(
        "Model", "Trainer", "Python", "Of which streaming", "C++", "Floor", "1.1 x C++ + 2 µs a tensor", "Connect"
    )
    last: tuple[object, dict[str, float]] = None, {}
    for name in arguments.configs:
        config = CONFIGS / f"{name}.json"
        for trainer in arguments.trainers:
            title, options = TRAINERS[trainer]
            # Runs of the same command next to each other are shared.
            before = last[1] if last[0] == (name, options) else native(config, 2, *options)
            python = json.loads(torchrun(HERE / "package_job.py", config, trainer).output.splitlines()[-1])
            after = native(config, 2, *options)
            last = (name, options), after
            alone, floor = (statistics.mean((before[key], after[key])) for key in ("seconds", "floor_seconds"))
            times = python["seconds"], python["stream"], alone, floor, 1.1 * alone + 2e-6 * python["tensors"]
            print_row(f"`{name}`", title, *(f"{seconds:.4f} s" for seconds in times), f"{python['connect']:.2f} s")


if __name__ == "__main__":
    main()
