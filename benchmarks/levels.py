"""Times verl's update of SGLang by its own path and at our three levels, the third between two runs of `reshard bench`.

It needs the environment of the Python tests, whose stand-ins let verl and SGLang run without a GPU.
"""

import argparse
import json
import os
import sys

from measure import CONFIGS, HERE, native, print_head, print_row, run

TESTS = HERE.parent / "tests/python"
FOLDERS = [HERE.parent / "adapters", TESTS, TESTS / "verl_trainer"]
PHASES = {
    "gather": "verl's gather",
    "rest": "Grouping, packing, handles",
    "load": "Engine calls",
    "end": "Finish, flush",
}
REPORTED = ("prepare", "stream", "commit")
METHODS = {"3": "Level 3", "2": "Level 2", "1": "Level 1", "verl": "verl"}
TYPES = ["bf16", "fp32"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--configs", nargs="+", default=["dense", "moe"])
    parser.add_argument("--master-dtype", choices=TYPES, default="bf16")
    parser.add_argument("--bucket-megabytes", type=int, default=512)
    parser.add_argument("--seconds", type=float, default=4, help="for each method's updates, of which 1 to 15 run")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    arguments = parser.parse_args()
    os.environ["PYTHONPATH"] = os.pathsep.join(map(str, FOLDERS))

    for name in arguments.configs:
        master = arguments.master_dtype
        config = CONFIGS / f"{name}.json"
        floor = native(config, 2, "--from", "fsdp2:shard=2", "--to", "vllm:tp=2")["floor_seconds"]
        job = [HERE / "levels_job.py", config, master, arguments.bucket_megabytes, arguments.seconds]
        results = json.loads(run(sys.executable, *job, *arguments.methods).output.splitlines()[-1])

        methods = results["methods"]
        print_head(f"`{name}`", "Update (runs)", *PHASES.values(), "Against verl", "Over floor", "First update")
        for title, times in methods.items():
            print_row(
                METHODS[title],
                f"{times['total']:.3f} s ({times['runs']})",
                *(f"{times[phase]:.3f} s" if times[phase] >= 0.0005 else "" for phase in PHASES),
                f"{methods['verl']['total'] / times['total']:.1f}x" if "verl" in methods else "",
                f"{times['total'] / floor:.1f}",
                f"{times['first']:.1f} s",
            )
        if "3" not in methods:
            continue
        print_head("Floor", "C++", "1.1 x C++ + 2 µs a tensor", "Level 3's `Report`", *REPORTED, "Tracing")
        apart = methods["3"]["native"]
        phases = [methods["3"][phase] for phase in REPORTED]
        figures = floor, apart, 1.1 * apart + 2e-6 * results["tensors"], sum(phases), *phases, results["tracing"]
        print_row(*(f"{seconds:.3f} s" for seconds in figures))


if __name__ == "__main__":
    main()
