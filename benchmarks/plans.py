"""Times planning for DeepSeek-V3, with its 671B parameters, from 1024 trainer ranks."""

from measure import CONFIGS, RESHARD, print_head, print_row, run


def main() -> None:
    print_head("From", "One target rank", "Whole plan")
    for source in ("megatron:pp=16,dp=64,ep=16,first=3,last=2", "fsdp2:shard=1024"):
        command = [RESHARD, "plan", CONFIGS / "deepseek-v3.json", "--from", source, "--to", "vllm:tp=32,ep=32"]
        runs = [run(*command, "--rank", 0), run(*command)]
        print_row(f"`{source}`", *(f"{one.seconds:.2f} s, {one.peak_mib:.0f} MiB" for one in runs))


if __name__ == "__main__":
    main()
