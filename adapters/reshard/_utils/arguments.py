"""Checks of the numbers that callers give."""

import operator
from typing import Any

from reshard._errors import InputError

MOST_RANKS = 1 << 20
MOST_REPLICAS = 4096


def whole_number(name: str, value: Any, least: int, most: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        number = None
    if number is None or not least <= number <= most:
        raise InputError(f"{name} must be a whole number from {least} to {most}, not {value!r}")
    return number


def rank_among(rank: Any, world_size: Any) -> tuple[int, int]:
    ranks = whole_number("world_size", world_size, 1, MOST_RANKS)
    return whole_number("rank", rank, 0, ranks - 1), ranks
