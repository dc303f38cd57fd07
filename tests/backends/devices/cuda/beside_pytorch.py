"""Checks the installed wheel against this interpreter's PyTorch, with no GPU. tools/test-wheel runs it."""

import ctypes
import json
import re
import subprocess
import sys
from pathlib import Path

import torch

import reshard
from fatbin import architectures_in
from reshard import _core

ROOT = Path(__file__).resolve().parents[4]


def check_update():
    trainer, engine = torch.nn.Linear(40, 72), torch.nn.Linear(40, 72).bfloat16()
    with reshard.Sender(trainer, "127.0.0.1:0") as sender, reshard.Receiver(engine, sender.address):
        sender.send(1)
    assert torch.equal(engine.weight, trainer.weight.bfloat16())


def check_kernels():
    module = Path(_core.__file__).read_bytes()
    built_with = re.search(rb"Cuda compilation tools, release (\d+)\.(\d+)", module)
    assert built_with, "the wheel lacks the kernels"
    # This PyTorch runs on any driver of its major version, and so must they.
    major = int(built_with[1])
    assert major <= int((torch.version.cuda or "99").split(".")[0]), f"the kernels need a driver for CUDA {major}"
    architectures = architectures_in(module)
    assert architectures == [80, 90, 100, 120], f"there is machine code only for {architectures}"
    return f"kernels from nvcc {major}.{int(built_with[2])}"


def check_nccl():
    wanted = ".".join(map(str, torch.cuda.nccl.version()[:3]))
    # The module asks for it by this name, which must give the copy that is loaded.
    ctypes.CDLL("libnccl.so.2")
    [library] = set(re.findall(r"/\S*libnccl\.so\S*", Path("/proc/self/maps").read_text()))
    # The program looks up every function that the module does.
    doctor = [sys.executable, "-c", "from _reshard_program import main; main()", "doctor", "--json"]
    found = json.loads(subprocess.check_output(doctor, env={"PYTHONPATH": str(Path(_core.__file__).parents[1])}))
    assert found["nccl"]["detail"].startswith(f"version {wanted};"), found["nccl"]
    # The simulator defines those functions under nccl.h's declarations, and asserts the layouts of nccl_abi.h.
    nvidia = Path(library).parents[2]
    folders = [nvidia / "nccl/include", *nvidia.glob("cu*/include"), ROOT, ROOT / "interface/include", ROOT / "tests"]
    compiler = [
        "g++",
        "-std=c++20",
        "-fsyntax-only",
        *(f"-I{folder}" for folder in folders),
        "-I/usr/local/cuda/include",
    ]
    subprocess.run([*compiler, ROOT / "tests/backends/devices/cuda/simulator/libnccl.cpp"], check=True)
    return f"its NCCL {wanted}"


if __name__ == "__main__":
    check_update()
    nccl = check_nccl() if torch.version.cuda else "no NCCL, so that is SKIPPED"
    print(f"Beside PyTorch {torch.__version__}: an update, {check_kernels()}, and {nccl}.")
