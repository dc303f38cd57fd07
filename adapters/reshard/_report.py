from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class Report:
    """One update, as one process saw it. Times are in seconds."""

    version: int
    replicas: tuple[int, ...]
    """Those that have this version now."""
    connect: float
    """Meeting and planning, if this update had to begin with those."""
    prepare: float
    """Until every rank of both sides was ready."""
    stream: float
    """Until every byte had landed everywhere."""
    commit: float
    pause: float
    """How long the engine's weights could not be served. If it is staged, only the report of `swap` has that."""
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

    @property
    def seconds(self) -> float:
        return self.prepare + self.stream + self.commit


@dataclass(frozen=True, kw_only=True)
class Audit:
    """What an audit has found to be as it was written."""

    version: int
    bytes: int
    """Of the buffers that were read."""
    skipped: tuple[str, ...]
    """The buffers that the engine does not keep as they were delivered, or that the updates leave out."""


def combine(reports: Sequence[Report]) -> Report:
    """Of replicas that were updated side by side: the times of the slowest, and the bytes of all."""
    slowest = max(reports, key=lambda report: report.seconds)
    return Report(
        version=slowest.version,
        replicas=tuple(sorted(replica for report in reports for replica in report.replicas)),
        connect=max(report.connect for report in reports),
        prepare=slowest.prepare,
        stream=slowest.stream,
        commit=slowest.commit,
        pause=max(report.pause for report in reports),
        bytes_sent=sum(report.bytes_sent for report in reports),
        bytes_received=sum(report.bytes_received for report in reports),
        buckets_sent=sum(report.buckets_sent for report in reports),
        working_bytes=sum(report.working_bytes for report in reports),
        device_bytes=sum(report.device_bytes for report in reports),
        digest=slowest.digest if all(report.digest == slowest.digest for report in reports) else None,
        fallbacks={name: reason for report in reports for name, reason in report.fallbacks.items()},
    )
