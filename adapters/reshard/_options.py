from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, get_args

from reshard._arguments import whole_number
from reshard._errors import InputError

Transport = Literal["automatic", "shared_memory", "network"]

# A connection has one value of each of these.
SHARED = (
    "bucket_bytes",
    "group_bytes",
    "transport",
    "only",
    "digest",
    "compare_replicas",
    "delta",
    "power_of_two_scales",
)


@dataclass(frozen=True, kw_only=True)
class Options:
    """`timeout`, `threads` and `token` are a process's own. The rest may be set on either side, and hold for both."""

    timeout: float = 300.0
    """Seconds to wait for the other processes in one phase, such as moving the whole model. Once processes have met,
    the shortest of their timeouts holds for the phases of an update."""
    threads: int | None = None
    """Threads that copy. The default is this process's share of its cores, up to 8."""
    bucket_bytes: int | None = None
    """How much travels at a time. The default suits the transport and the model."""
    group_bytes: int | None = None
    """How much goes into a group of whole tensors, unless one needs more. The default is 16 MiB."""
    transport: Transport = "automatic"
    """Shared memory on a host and Gloo between hosts, or only one of them."""
    only: Sequence[str] | None = None
    """Update just the logical tensors with these names."""
    digest: bool = True
    """Commit only if each engine rank's digest of what it wrote is the trainer's digest of what it packed."""
    compare_replicas: bool = False
    """Before each update, read all replicas in the trainer, and refuse it if they differ."""
    delta: bool = False
    """Send only what has changed since the last update. Both ends keep what passes between them in host memory."""
    power_of_two_scales: bool = False
    """When quantising to block FP8, round each scale up to a power of two. vLLM and SGLang set it if they need it."""
    token: str | None = field(default=None, repr=False)
    """A secret that every rank must have in order to join. The default is the environment's RESHARD_TOKEN, if any."""

    def __post_init__(self) -> None:
        if not isinstance(self.timeout, int | float) or not 0 < self.timeout <= 365 * 24 * 3600:
            raise InputError(f"timeout must be above 0 s and at most a year, not {self.timeout!r}")
        for name, least, most in ("threads", 1, 256), ("bucket_bytes", 64, 1 << 30), ("group_bytes", 1, 1 << 48):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, whole_number(name, getattr(self, name), least, most))
        for name in "digest", "compare_replicas", "delta", "power_of_two_scales":
            if not isinstance(getattr(self, name), bool):
                raise InputError(f"{name} must be True or False, not {getattr(self, name)!r}")
        if self.transport not in get_args(Transport):
            raise InputError(f"transport must be one of {', '.join(get_args(Transport))}, not {self.transport!r}")
        if self.token is not None and not (isinstance(self.token, str) and self.token):
            raise InputError("the token must be a str that is not empty")
        if self.only is not None:
            names = list(self.only) if isinstance(self.only, Iterable) else []
            if isinstance(self.only, str) or not names or not all(isinstance(name, str) for name in names):
                raise InputError(f"only must be a list of one or more names, not {self.only!r}")
            object.__setattr__(self, "only", tuple(sorted(set(names))))
