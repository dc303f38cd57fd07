"""Starts the wheel's `reshard` program. It lies outside the package, whose import of PyTorch takes seconds."""

import os
import signal
import sys
from pathlib import Path


def main() -> None:
    # Python ignores these, and the program would inherit that.
    for number in signal.SIGPIPE, signal.SIGXFSZ:
        signal.signal(number, signal.SIG_DFL)
    os.execv(Path(__file__).parent / "reshard" / "bin" / "reshard", ["reshard", *sys.argv[1:]])
