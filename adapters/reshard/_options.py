from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal, get_args

import torch

from reshard._errors import InputError
from reshard._utils.arguments import whole_number

Transport = Literal["automatic", "shared_memory", "network", "nccl"]

# What None stands for. The other side may change that, but not a value that was given.
WHEN_UNSET: dict[str, Any] = {"digest": True, "keep_device_memory": True, "skip_unused": False}
LIMITS = (
    ("threads", 1, 256),
    ("bucket_bytes", 64, 1 << 30),
    ("group_bytes", 1, 1 << 48),
    ("device_bytes", 2 << 20, 1 << 48),
)


@dataclass(frozen=True, kw_only=True)
class Options:
    """`timeout`, `threads`, `device` and `token` are a process's own. Either side may set the rest, for both."""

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
    """Shared memory or CUDA IPC on a host, and TCP or NCCL between hosts. Or only the first two; TCP for everything;
    or NCCL between any two GPUs."""
    device: torch.device | str | int | None = None
    """The GPU that copies, and that tensors may be on as well as on the host; or "cpu". The default is the model's."""
    device_bytes: int | None = None
    """The most GPU memory that a process's buckets take, for each connection. The default is 512 MiB."""
    keep_device_memory: bool | None = None
    """If False, that memory and the groups' are freed after each update. The default is True."""
    only: Sequence[str] | None = None
    """Update just the logical tensors with these names."""
    skip_unused: bool | None = None
    """Leave out, with a warning, whole parts of the model that the engine lacks, such as a value head. By default they
    are refused."""
    digest: bool | None = None
    """Commit only if each engine rank's digest of what it wrote is the trainer's digest of what it packed. The default
    is True."""
    compare_replicas: bool = False
    """Before each update, read all replicas in the trainer, and refuse it if they differ."""
    delta: bool = False
    """Send only what has changed since the last update. Both ends keep what passes between them in host memory."""
    fan_out: bool = False
    """Replicas that are alike pass the bytes on to one another, so the trainer sends them once. They then wait for
    one another, and a failure of one delays the rest."""
    power_of_two_scales: bool = False
    """When quantising to block FP8, round each scale up to a power of two. vLLM and SGLang set it if they need it."""
    token: str | None = field(default=None, repr=False)
    """A secret that every rank must have in order to join. The default is the environment's RESHARD_TOKEN; or else one
    that an updater makes for its job; or else the user's own, in ~/.config/reshard/token."""

    def __post_init__(self) -> None:
        if not isinstance(self.timeout, int | float) or not 0 < self.timeout <= 365 * 24 * 3600:
            raise InputError(f"timeout must be above 0 s and at most a year, not {self.timeout!r}")
        for name, least, most in LIMITS:
            if getattr(self, name) is not None:
                object.__setattr__(self, name, whole_number(name, getattr(self, name), least, most))
        for name in (*WHEN_UNSET, "compare_replicas", "delta", "fan_out", "power_of_two_scales"):
            value = getattr(self, name)
            if not isinstance(value, bool) and not (value is None and name in WHEN_UNSET):
                raise InputError(f"{name} must be True or False, not {value!r}")
        if self.transport not in get_args(Transport):
            raise InputError(f"transport must be one of {', '.join(get_args(Transport))}, not {self.transport!r}")
        if self.device is not None:
            object.__setattr__(self, "device", device_of(self.device))
        if self.token is not None and not (isinstance(self.token, str) and self.token):
            raise InputError("the token must be a str that is not empty")
        if self.only is not None:
            names = list(self.only) if isinstance(self.only, Iterable) else []
            if isinstance(self.only, str) or not names or not all(isinstance(name, str) for name in names):
                raise InputError(f"only must be a list of one or more names, not {self.only!r}")
            if flawed := [name for name in names if not name.isprintable()]:
                raise InputError(f"only has {flawed[0]!r}, which is no tensor's name")
            object.__setattr__(self, "only", tuple(sorted(set(names))))


# A connection has one value of each of these.
SHARED = tuple(one.name for one in fields(Options) if one.name not in ("timeout", "threads", "device", "token"))


def device_of(given: torch.device | str | int) -> torch.device:
    try:
        device = torch.device("cuda", given) if isinstance(given, int) else torch.device(given)
    except (RuntimeError, TypeError):
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise InputError(f'device must be "cpu", or a GPU such as "cuda", "cuda:1" or 1, not {given!r}')
    return device
