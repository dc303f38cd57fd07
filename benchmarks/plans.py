"""Times planning for DeepSeek-V3, with its 671B parameters, from 1024 trainer ranks."""

import json

from measure import CONFIGS, RESHARD, print_head, print_row, run


def main() -> None:
    print_head("From", "One target rank", "Its copy tables", "Whole plan")
    for source in ("megatron:pp=16,dp=64,ep=16,first=3,last=2", "fsdp2:shard=1024"):
        command = [RESHARD, "plan", CONFIGS / "deepseek-v3.json", "--from", source, "--to", "vllm:tp=32,ep=32"]
        runs = [run(*command, "--rank", 0, "--json"), run(*command)]
        one, whole = (f"{each.seconds:.2f} s, {each.peak_mib:.0f} MiB" for each in runs)
        print_row(f"`{source}`", one, f"{json.loads(runs[0].output)['table_bytes'] / 2**20:.0f} MiB", whole)


if __name__ == "__main__":
    main()
