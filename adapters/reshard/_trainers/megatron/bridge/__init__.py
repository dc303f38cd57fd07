"""Learns from Megatron-Bridge which part of the hub's tensors each of a rank's weights is.

1. `export` runs Bridge's own export on one rank alone. Nothing is gathered, so no rank waits for another.
2. `trace` runs that on stand-ins, and reads the pieces from what comes out.
3. `check` compares those with a family's.

`releases` has every use of Bridge's API. reshard never imports Bridge first: that loads every model's code, and
ModelOpt, and a program that has not done it has not built its model with Bridge.
"""

import sys
from typing import Any


def is_imported() -> bool:
    return "megatron.bridge" in sys.modules


def has_built(chunk: Any) -> bool:
    """Whether Bridge has chosen the model's layers. Another framework's may have their rows in another order."""
    return any(kind.__module__.startswith("megatron.bridge.") for kind in type(chunk.config).__mro__)
