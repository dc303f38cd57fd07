"""What the logger `reshard` says of connections and updates. One process of a job calls this, once for each update."""

import logging
from collections.abc import Iterable, Mapping, Sequence

from reshard._errors import some_of
from reshard._report import EVERY_TENSOR, Report

log = logging.getLogger("reshard")

_MOST_REASONS = 3


def log_update(report: Report, level: int | None = None, warnings: Iterable[str] = ()) -> None:
    """Logs trainer rank 0's `report`, after the connection if that is new. `warnings` are the engines' own."""
    at_level = f" at level {level}" if level else ""
    warnings = list(dict.fromkeys(warnings))
    if report.joined:
        whole = f"; {_tensors(list(report.fallbacks))} sent whole" if report.fallbacks else ""
        trainers, transports = _count(report.trainer_ranks, "trainer rank"), ", ".join(report.transports)
        log.info("Connected %s to %s%s, by %s%s", trainers, _replicas(report.joined), at_level, transports, whole)
        warnings = [*_fallbacks(report.fallbacks), *warnings]
        if report.left_unchanged:
            warnings.insert(0, f"Updates leave {some_of(report.left_unchanged)} unchanged, as the trainer sends none")
    if warnings:
        log.warning("%s", "; ".join(warnings))
    log.info(
        "Updated to version %d%s in %.3f s: paused for %.3f s, %.1f MB sent by rank 0, digest %s",
        *(report.version, at_level, report.seconds, report.pause, report.bytes_sent / 1e6, report.digest or "none"),
    )


def _replicas(joined: Mapping[int, int]) -> str:
    """Such as "replicas 0, 1 (2 ranks each) and replica 2 (1 rank)"."""
    phrases = []
    for ranks in dict.fromkeys(joined.values()):
        numbers = [str(replica) for replica in sorted(joined) if joined[replica] == ranks]
        several = len(numbers) > 1
        phrases.append(f"replica{'s' * several} {', '.join(numbers)} ({_count(ranks, 'rank')}{' each' * several})")
    return " and ".join(phrases)


def _fallbacks(fallbacks: Mapping[str, str]) -> list[str]:
    by_reason: dict[str, list[str]] = {}
    for name, reason in fallbacks.items():
        by_reason.setdefault(reason, []).append(name)
    phrases = [
        f"{'every tensor' if EVERY_TENSOR in names else names[0]}{f' and {len(names) - 1} more' * (len(names) > 1)} "
        f"sent whole: {reason}"
        for reason, names in by_reason.items()
    ]
    if len(phrases) > _MOST_REASONS:
        phrases[_MOST_REASONS:] = [f"Report.fallbacks has {_count(len(phrases) - _MOST_REASONS, 'more reason')}"]
    return phrases


def _tensors(names: Sequence[str]) -> str:
    return "every tensor" if EVERY_TENSOR in names else _count(len(names), "tensor")


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
