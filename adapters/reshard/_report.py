from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

EVERY_TENSOR = "*"  # Among a report's fallbacks.
TIMES = ("connect", "prepare", "stream", "commit", "pause", "lag")
TOTALS = ("bytes_sent", "bytes_received", "buckets_sent", "working_bytes", "device_bytes")


@dataclass(frozen=True, kw_only=True)
class Report:
    """One update, as one process saw it. Times are in seconds."""

    version: int
    replicas: tuple[int, ...]
    """Those that have this version now."""
    connect: float
    """Joining and planning, if this update had to begin with those; and with fan-out, any tries that failed."""
    prepare: float
    """Until every rank of both sides was ready."""
    stream: float
    """Until every byte had landed everywhere."""
    commit: float
    pause: float
    """How long the engine's weights could not be served. If it is staged, only the report of `swap` has that."""
    slowest: str
    """The rank that the others waited for, such as "engine rank 1". Ranks in one process go by the trainer's name."""
    slowest_rank: int = 0
    slowest_replica: int = -1
    """The same as numbers. The replica is -1 for a rank of the trainer."""
    lag: float
    """The longest that another waited for it."""
    bytes_sent: int
    """To other processes."""
    bytes_received: int
    buckets_sent: int
    working_bytes: int
    """The connection's own host memory: buckets, groups and copy tables."""
    device_bytes: int
    """Likewise on the GPU, during an update, and without what NCCL allocates."""
    digest: str | None
    """Of the tensors that were updated, in the engine's types. Replicas that differ in those have none in common."""
    fallbacks: Mapping[str, str] = field(default_factory=dict)
    """The tensors that an engine takes whole because it cannot take them as shards, each with the reason."""
    left_unchanged: tuple[str, ...] = ()
    """The parts of the engine's model, such as a vision tower, that the trainer lacks or excludes."""
    checked: bool = False
    """Whether vLLM's or SGLang's own loader has confirmed the layout in this update."""
    trainer_ranks: int = 1
    joined: Mapping[int, int] = field(default_factory=dict)
    """The replicas whose connection has carried no update before this one, each with its number of ranks."""
    transports: tuple[str, ...] = ()
    """Those that any rank uses: "direct copies", "shared memory", "network", "CUDA IPC" or "NCCL"."""

    @property
    def seconds(self) -> float:
        return self.prepare + self.stream + self.commit

    def metrics(self, prefix: str = "reshard/") -> dict[str, float]:
        """The figures by name, for a metrics logger."""
        figures = {f"{name}_seconds": getattr(self, name) for name in TIMES}
        figures |= {name: getattr(self, name) for name in ("version", *TOTALS, "slowest_rank", "slowest_replica")}
        figures["slowest_is_engine"] = int(self.slowest_replica >= 0)
        figures |= {"replicas": len(self.replicas), "fallback_tensors": len(self.fallbacks)}
        return {prefix + name: value for name, value in figures.items()}


@dataclass(frozen=True, kw_only=True)
class EngineReport(Report):
    """An update of inference engines. Its `pause` is the longest from a request to pause to the answer to resume."""

    level: int
    """3 for shard to shard, 2 for whole tensors."""

    def metrics(self, prefix: str = "reshard/") -> dict[str, float]:
        return super().metrics(prefix) | {f"{prefix}level": self.level}


@dataclass(frozen=True, kw_only=True)
class Audit:
    """What an audit has found to be as it was written."""

    version: int
    bytes: int
    """Of the buffers that were read."""
    skipped: tuple[str, ...]
    """The buffers that the engine does not keep as they were delivered, or that the updates leave out."""


def rank_name(rank: int, replica: int, *, names_replica: bool = True) -> str:
    """The trainer's replica is -1."""
    if replica < 0:
        return f"trainer rank {rank}"
    return f"engine rank {rank} of replica {replica}" if names_replica else f"engine rank {rank}"


def combine(reports: Sequence[Report]) -> Report:
    """Joins the reports of replicas that were updated side by side: the times of the slowest, and the bytes of all."""
    if len(reports) == 1:
        return reports[0]
    traffic = {report.replicas: report for report in reports}.values()  # Those in one connection tell of the same.
    slowest = max(reports, key=lambda report: report.seconds)
    return replace(
        slowest,
        replicas=tuple(sorted(replica for report in traffic for replica in report.replicas)),
        connect=max(report.connect for report in reports),
        pause=max(report.pause for report in reports),
        slowest=rank_name(slowest.slowest_rank, slowest.slowest_replica),
        digest=slowest.digest if all(report.digest == slowest.digest for report in reports) else None,
        fallbacks={name: reason for report in reports for name, reason in report.fallbacks.items()},
        left_unchanged=tuple(sorted({name for report in reports for name in report.left_unchanged})),
        checked=any(report.checked for report in reports),
        joined={replica: ranks for report in reports for replica, ranks in report.joined.items()},
        transports=tuple(sorted({name for report in reports for name in report.transports})),
        **{name: sum(getattr(report, name) for report in traffic) for name in TOTALS},
    )
