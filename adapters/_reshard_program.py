"""Starts the wheel's `reshard` program. It lies outside the package, whose import of PyTorch takes seconds."""

import os
import signal
import sys
from pathlib import Path


def main() -> None:
    # Python ignores these, and the program would inherit that.
    for number in signal.SIGPIPE, signal.SIGXFSZ:
        signal.signal(number, signal.SIG_DFL)
    # PyTorch's wheels bring an NCCL, which the loader does not know of.
    nccl = [folder for entry in sys.path if os.path.isdir(folder := os.path.join(entry, "nvidia", "nccl", "lib"))]
    if nccl:
        os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, [os.environ.get("LD_LIBRARY_PATH"), nccl[0]]))
    os.execv(Path(__file__).parent / "reshard" / "bin" / "reshard", ["reshard", *sys.argv[1:]])
