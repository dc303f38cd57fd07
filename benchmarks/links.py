"""Times updates between hosts, beside the bound that `reshard plan` gives for the measured rate of their links.

The hosts are network namespaces, so this needs root.
"""

import argparse
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hosts import isolate, make_hosts, mpirun, run_on_hosts
from measure import CONFIGS, HERE, RESHARD, print_head, print_row, run

REPLICAS = 4


@dataclass(frozen=True)
class Bench:
    config: Path
    rate: float  # In bytes a second, as measured.

    def bound(self, layouts: str) -> float:
        hosts = ["--gpus-per-host", 1, "--link-rate", f"{self.rate / 1e6:f}MB/s"]
        plan = json.loads(run(RESHARD, "plan", self.config, *layouts.split(), *hosts, "--json").output)
        return float(plan["least_seconds"])

    def over_mpi(self, hosts: list[int], options: str) -> Any:
        command = [RESHARD, "bench", self.config, *options.split(), "--transport", "mpi", "--updates", 5, "--json"]
        return json.loads(run(*mpirun(hosts), *command).output)

    def in_python(self, hosts: int, script: str, *arguments: str) -> Any:
        return json.loads(run_on_hosts(hosts, HERE / script, self.config, *arguments).splitlines()[-1])


def print_times(case: str, bound: float, times: dict[str, float]) -> None:
    for method, seconds in times.items():
        print_row(case, method, f"{seconds:.3f} s", f"{bound:.3f} s", f"{bound / seconds:.0%}")


def one_replica(bench: Bench) -> None:
    layouts = "--from fsdp2 --to vllm --placement separate"
    bound = bench.bound(layouts)
    dense, delta = (bench.over_mpi([0, 1], layouts + more) for more in ("", " --delta 0.01"))
    python = bench.in_python(2, "links_job.py", "dense", "delta", "broadcast")
    times = {"MPI": dense["seconds"], "TCP": python["dense"], "`broadcast`": python["broadcast"]}
    print_times("One replica", bound, times)
    # The plan knows nothing of values, so this bound is for the bytes that were sent.
    times = {"MPI": delta["seconds"], "TCP": python["delta"]}
    print_times("One replica, 1% changed", delta["wire_bytes"] / bench.rate, times)


def many_replicas(bench: Bench) -> None:
    layouts = f"--from fsdp2 --to vllm:dp={REPLICAS} --placement separate"
    # Each side gets half of the processes, so all but one of the trainer's are idle.
    native = bench.over_mpi([0] * REPLICAS + list(range(1, REPLICAS + 1)), layouts)
    python = bench.in_python(1 + REPLICAS, "links_job.py", "fan_out", "dense", "broadcast")
    times = {
        "MPI": native["seconds"],
        "TCP, `fan_out`": python["fan_out"],
        "TCP, a connection each": python["dense"],
        "`broadcast`": python["broadcast"],
    }
    print_times(f"{REPLICAS} replicas", bench.bound(layouts), times)


def colocated(bench: Bench) -> None:
    layouts = "--from fsdp2:shard=2 --to vllm:tp=2"
    times = {
        "MPI": bench.over_mpi([0, 1], layouts)["seconds"],
        "TCP": bench.in_python(2, "links_job.py", "colocated")["colocated"],
    }
    peers = bench.in_python(2, "peers.py")
    print_times("Colocated", bench.bound(layouts), times | {f"`{m}`": peers[m] for m in ("direct", "bucketed")})


CASES: dict[str, Callable[[Bench], None]] = {"one": one_replica, "many": many_replicas, "colocated": colocated}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabits", type=int, default=1000, help="the rate of each link, each way")
    parser.add_argument("--config", type=Path, default=CONFIGS / "small.json", help="of a Qwen2 or Qwen3-MoE model")
    parser.add_argument("--cases", nargs="+", default=list(CASES), choices=CASES)
    arguments = parser.parse_args()
    if arguments.megabits < 10:
        parser.error(f"--megabits must be 10 or more, not {arguments.megabits}")

    isolate()
    make_hosts(1 + REPLICAS, arguments.megabits)
    rate = float(run_on_hosts(2, HERE / "link_rate.py", arguments.megabits * 10**6 // 8))
    print(f"Links are limited to {arguments.megabits} Mbit/s, and a TCP stream gets {rate * 8 / 1e6:.0f}.")
    print_head("Case", "Method", "Update", "Bound", "Of the link's rate")
    for case in arguments.cases:
        CASES[case](Bench(arguments.config, rate))


if __name__ == "__main__":
    main()
