"""Records how PyTorch casts between F32, BF16 and F16."""

import json
from itertools import permutations

import numpy as np
import torch

from common import DTYPES, RECORDED, hash_bytes

# Low halves of an F32 that lie on and beside the ties of both 16-bit types.
LOW_HALVES = "0000 0001 0fff 1000 1001 1fff 2000 3000 4000 7fff 8000 8001 c000 efff f000 ffff"


def inputs(dtype: torch.dtype) -> torch.Tensor:
    halves = np.arange(1 << 16, dtype=np.uint32)
    if dtype != torch.float32:
        return torch.from_numpy(halves.astype(np.uint16)).view(dtype)
    low = np.array([int(half, 16) for half in LOW_HALVES.split()], dtype=np.uint32)
    return torch.from_numpy((halves[:, None] << 16 | low).ravel()).view(dtype)


def with_one_nan(values: torch.Tensor) -> torch.Tensor:
    """The bits of `values`, with all ones for each NaN, since payloads depend on the processor."""
    bits = values.view(torch.int32 if values.dtype == torch.float32 else torch.int16)
    return bits.masked_fill(values.isnan(), -1)


def main() -> None:
    record = {"made_by": f"torch {torch.__version__}"}
    for source, target in permutations(DTYPES, 2):
        record[f"{DTYPES[source]}>{DTYPES[target]}"] = hash_bytes(with_one_nan(inputs(source).to(target)))
    RECORDED.mkdir(exist_ok=True)
    (RECORDED / "casts.json").write_text(json.dumps(record, indent=2) + "\n")


if __name__ == "__main__":
    main()
