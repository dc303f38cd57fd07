"""The trainer's side: the updates of levels 1, 2 and 3."""

import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from reshard import InputError, Options, _control
from reshard._control import Candidate, Coordinator, SenderTransfer
from reshard._control.store_group import own_rank
from reshard._control.updater import listed, run_update, version_of
from reshard._report import EVERY_TENSOR, EngineReport
from reshard._utils.log import log
from reshard.sglang._client import SglangClient, routes_of
from reshard.sglang._transfers import GatheredTransfer, Validator, WholeTensorTransfer, client_of
from reshard.sglang._whole.groups import Named, check_only

_BUCKET_MEGABYTES = 256


def _bytes_of(bucket_megabytes: float) -> int:
    if bucket_megabytes <= 0:
        raise InputError(f"bucket_megabytes must be greater than 0, got {bucket_megabytes}")
    return max(1, int(bucket_megabytes * (1 << 20)))


def _coordinator_of(engines: object, options: Options, cuda_ipc: bool) -> Coordinator:
    """An engine that several ranks name is one replica."""

    def candidate(engine: object) -> Candidate:
        routes = routes_of(engine)
        make = partial(SglangClient, routes, options, cuda_ipc=cuda_ipc)
        return Candidate(routes.identity, routes.shares_memory(options.timeout), make)

    return Coordinator(lambda: list(map(candidate, listed(engines))), options.timeout)


def _chosen(named_tensors: Iterable[Named], only: Collection[str]) -> Iterator[Named]:
    names = set()
    for name, tensor in named_tensors:
        names.add(name)
        if name in only:
            yield name, tensor
    check_only(only, names)


@contextmanager
def _announcing(coordinator: Coordinator, version: int | None = None, asleep: bool = False) -> Iterator[None]:
    """Tells the clients what they cannot learn from SGLang: whether it sleeps, and whether a call is a repetition."""
    clients = list(map(client_of, coordinator.replicas.values()))
    for client in clients:
        client.coming_version, client.is_asleep = str(version), asleep
    try:
        yield
    finally:
        for client in clients:
            client.coming_version, client.is_asleep = None, False
    for client in clients:
        client.forget_wakings()


def update_weights(
    named_tensors: Iterable[tuple[str, torch.Tensor]],
    engines: Any,
    version: int,
    *,
    bucket_megabytes: float = _BUCKET_MEGABYTES,
    asleep: bool = False,
    checkpoint: str | Path | None = None,
    validate: bool = True,
    cuda_ipc: bool = False,
    options: Options | None = None,
) -> None:
    """Level 1: sends whole tensors or DTensors under their hub names, with one call to each engine for each group.

    Every trainer rank calls it with the same tensors in the same order. The other arguments are as for `Updater`.
    """
    start, options = time.perf_counter(), options or Options()
    for name in "digest", "compare_replicas":
        if getattr(options, name):
            raise InputError(f"update_weights cannot honour Options({name}=True); use an Updater, or leave that out")
    bucket_bytes = _bytes_of(bucket_megabytes)
    coordinator, validator = _coordinator_of(engines, options, cuda_ipc), Validator(checkpoint, validate, options)
    coordinator.ask(validator.check_engine)
    if options.only is not None:
        chosen = _chosen(named_tensors, frozenset(options.only))
        listed_early: list[Named] = []
        is_collection = isinstance(named_tensors, Collection)
        coordinator.all_gather(lambda: listed_early.extend(chosen if is_collection else ()))  # Before any pause.
        named_tensors = listed_early if is_collection else chosen
    transfer = GatheredTransfer(coordinator, validator, named_tensors, bucket_bytes)
    with _announcing(coordinator, version_of(version), asleep):
        run_update(coordinator, transfer, version, resume=True)
    if own_rank() == 0:
        seconds = time.perf_counter() - start
        log.info("Updated to version %d at level 1 in %.3f s: %d tensors", version, seconds, len(transfer.names))


class Updater(_control.Updater):
    """Keeps SGLang engines up to date with `model`. Every trainer rank makes one, and calls the same methods.

    `engines` is a `Server`, a URL, an `sglang.Engine`, a Ray actor that is or holds one, or a list of them; a rank that
    has none passes None. The default `level` is 3, shard to shard, if every engine can do that, and else 2, whole
    tensors in one flat buffer.

    At level 3, `check` compares the first update with the engine's own loader, bit for bit; and with `staged`, the
    engines receive into host memory while they serve, and pause only to swap. At level 2, tensors go in groups of
    `bucket_megabytes`; with `validate` they are first compared with the headers of `checkpoint`, whose default is the
    one that the engine started from. They go through host memory, or with `cuda_ipc` stay on this process's GPU, which
    every rank of the engine must then see. The other arguments are as for `Sender`, but that a free port on rank 0
    is the default address.
    """

    def __init__(
        self,
        model: Any,
        engines: Any,
        *,
        level: int | None = None,
        check: bool = False,
        staged: bool = False,
        bucket_megabytes: float = _BUCKET_MEGABYTES,
        checkpoint: str | Path | None = None,
        validate: bool = True,
        cuda_ipc: bool = False,
        address: str | None = None,
        config: Any = None,
        exclude: Collection[str] = (),
        rename: Mapping[str, str] | None = None,
        options: Options | None = None,
    ) -> None:
        if level not in (None, 2, 3):
            raise InputError(f"level is 3 (sharded) or 2 (whole tensors), not {level!r}; for 1, call update_weights")
        bucket_bytes = _bytes_of(bucket_megabytes)
        if staged and level == 2:
            raise InputError("a staged update must be sharded (level=3)")
        options = options or Options()
        coordinator = _coordinator_of(engines, options, cuda_ipc)
        why = next(filter(None, coordinator.ask(lambda replica: client_of(replica).unsupported_reason)), None)
        if why and (level == 3 or staged):
            raise InputError(f"sharded updates (level=3) cannot be had: {why}")
        sending: dict[str, Any] = {"address": address, "config": config, "exclude": exclude, "rename": rename}
        if why or level == 2:
            validator, options = Validator(checkpoint, validate, options), replace(options, group_bytes=bucket_bytes)
            coordinator.ask(validator.check_engine)
            super().__init__(coordinator, WholeTensorTransfer(coordinator, model, validator, options, **sending))
            self._transfer.fallbacks = {EVERY_TENSOR: why} if why and level is None else {}
        else:
            sending |= {"check": check, "staged": staged}
            super().__init__(coordinator, SenderTransfer(coordinator, model, level=3, options=options, **sending))

    def update(self, version: int, *, asleep: bool = False, resume: bool = True) -> EngineReport:
        """Pauses the engines, writes, flushes their caches, sets `version` and resumes. With `asleep`, it also wakes
        engines that have released their memory.

        Without `resume` they stay paused, and their KV caches asleep, until `wake_up`. If one fails, the others are
        still updated. The error is then raised on every rank, and names any engine that is left paused.
        """
        with _announcing(self._coordinator, version_of(version), asleep):
            return super().update(version, resume=resume)

    def wake_up(self) -> None:
        with _announcing(self._coordinator):
            super().wake_up()
