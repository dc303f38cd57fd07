"""The benchmark must not die of a typo when a GPU is to be had."""

import json
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[3]
SMALL = {"vocab_size": 64, "hidden_size": 56, "intermediate_size": 32, "num_hidden_layers": 1}
ON_THE_SIMULATOR = """
import simulated_cuda, torch
simulated_cuda.install()
torch.cuda.get_device_name = lambda: "the simulator"
"""


def test_the_packages_benchmark_runs(simulated, tmp_path):
    for name, more in ("dense", {}), ("moe", {"num_experts": 2}):
        config = json.loads((ROOT / f"benchmarks/configs/{name}.json").read_text())
        (tmp_path / f"{name}.json").write_text(json.dumps(config | SMALL | more))
    (tmp_path / "sitecustomize.py").write_text(ON_THE_SIMULATOR)
    path = os.pathsep.join(map(str, (tmp_path, ROOT / "adapters", ROOT / "tests/python")))
    command = [sys.executable, ROOT / "benchmarks/gpu_package.py", "--configs", tmp_path, "--updates", "2"]
    said = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": path}, text=True, timeout=300)
    assert [line.count(" ms |") for line in said.splitlines() if line.startswith("| `")] == [3, 3]
    assert "On the simulator" in said
