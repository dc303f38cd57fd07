"""Times planning for DeepSeek-V3, with its 671B parameters, and gives the bound that links set on its update."""

import json

from measure import CONFIGS, RESHARD, print_head, print_row, run

PLAN = [RESHARD, "plan", CONFIGS / "deepseek-v3.json"]
# Each has 256 GPUs in all.
CLUSTERS = [
    ("colocated", "megatron:pp=8,dp=32,ep=32,first=7,last=6", "vllm:tp=8,dp=32,ep=256"),
    ("colocated", "megatron:pp=8,dp=32,ep=32,first=7,last=6", "vllm:tp=32,dp=8"),
    ("colocated", "fsdp2:shard=256", "vllm:tp=8,dp=32,ep=256"),
    ("separate", "megatron:pp=8,dp=16,ep=16,first=7,last=6", "vllm:tp=32,dp=4"),
]


def print_bounds() -> None:
    print_head("Placement", "From", "To", "Busiest link", "Bound at 400 Gbit/s", "At 3.2 Tbit/s")
    for placement, source, target in CLUSTERS:
        command = [*PLAN, "--from", source, "--to", target, "--placement", placement, "--gpus-per-host", 8, "--json"]
        plans = [json.loads(run(*command, "--link-rate", rate).output) for rate in ("400Gbit", "3.2Tbit")]
        link = plans[0]["busiest_link"]
        busiest = f"Host {link['host']}'s {link['direction']}, {link['bytes'] / 1e9:.0f} GB"
        bounds = (f"{plan['least_seconds']:.2f} s" for plan in plans)
        print_row(placement.capitalize(), f"`{source}`", f"`{target}`", busiest, *bounds)


def print_times() -> None:
    print_head("From", "One target rank", "Its copy tables", "Whole plan")
    for source in ("megatron:pp=16,dp=64,ep=16,first=3,last=2", "fsdp2:shard=1024"):
        command = [*PLAN, "--from", source, "--to", "vllm:tp=32,ep=32"]
        runs = [run(*command, "--rank", 0, "--json"), run(*command)]
        one, whole = (f"{each.seconds:.2f} s, {each.peak_mib:.0f} MiB" for each in runs)
        print_row(f"`{source}`", one, f"{json.loads(runs[0].output)['table_bytes'] / 2**20:.0f} MiB", whole)


if __name__ == "__main__":
    print_times()
    print_bounds()
