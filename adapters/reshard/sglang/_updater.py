"""The trainer's side: the updates of levels 1, 2 and 3."""

import hashlib
import time
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from reshard import _control
from reshard._control.coordinator import Candidate, Coordinator, ReplicaSet, listed
from reshard._control.report import EngineReport
from reshard._control.store_group import own_rank
from reshard._engines import WorkerConfig
from reshard._errors import InputError
from reshard._options import Options
from reshard._report import EVERY_TENSOR, Audit
from reshard._transfer.receiver import Receiver
from reshard._utils.arguments import whole_number
from reshard._utils.log import log
from reshard.sglang._clients import client_of
from reshard.sglang._replica import Replica
from reshard.sglang._whole.checkpoint import Checkpoint
from reshard.sglang._whole.groups import Named, check_only, groups
from reshard.sglang._whole.sink import FlatSink
from reshard.sglang._whole.watch import watching

_BUCKET_MEGABYTES = 256


def _bytes_of(bucket_megabytes: float) -> int:
    if bucket_megabytes <= 0:
        raise InputError(f"bucket_megabytes must be greater than 0, got {bucket_megabytes}")
    return max(1, int(bucket_megabytes * (1 << 20)))


def _replica_set_of(engines: object, options: Options, cuda_ipc: bool) -> ReplicaSet[Replica]:
    """An engine that several ranks name is one replica."""

    def candidate(engine: object) -> Candidate:
        client = client_of(engine)
        make = partial(Replica, engine, options, cuda_ipc=cuda_ipc)
        return Candidate(client._identity(), client._shares_memory(options.timeout), make)

    return ReplicaSet(lambda: list(map(candidate, listed(engines))), options.timeout)


def _checkpoints(
    replica_set: ReplicaSet[Replica], path: str | Path | None, validate: bool
) -> dict[Replica, Checkpoint]:
    """What whole tensors are to be compared with. An engine that can take none is refused, even without `validate`."""
    replica_set.ask(lambda replica: replica.check_takes_whole_tensors(path))
    found: dict[Replica, Checkpoint] = {}
    if validate:
        replica_set.ask(lambda replica: found.update({replica: Checkpoint(path or replica.model_path)}))
    return found


def _chosen(named_tensors: Iterable[Named], only: Collection[str]) -> Iterator[Named]:
    names = set()
    for name, tensor in named_tensors:
        names.add(name)
        if name in only:
            yield name, tensor
    check_only(only, names)


def _conclude(replica_set: ReplicaSet[Replica]) -> None:
    for replica in replica_set.replicas.values():
        replica.conclude()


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
    version = whole_number("version", version, -(1 << 63), (1 << 63) - 1)
    bucket_bytes = _bytes_of(bucket_megabytes)
    replica_set = _replica_set_of(engines, options, cuda_ipc)
    expected = _checkpoints(replica_set, checkpoint, validate)
    if options.only is not None:
        chosen = _chosen(named_tensors, frozenset(options.only))
        listed_early: list[Named] = []
        is_collection = isinstance(named_tensors, Collection)
        replica_set.all_gather_or_raise(
            lambda: listed_early.extend(chosen if is_collection else ())
        )  # Before anything is paused.
        named_tensors = listed_early if is_collection else chosen
    replica_set.ask(lambda replica: replica.expect(asleep, version))
    names: set[str] = set()
    errors: dict[Replica, Exception] = {}

    def prepare(replica: Replica) -> None:
        replica.refresh()
        replica.check_subset()
        if replica in expected and isinstance(named_tensors, Collection):  # An iterator shows its tensors only once.
            expected[replica].check(named_tensors)
            if options.only is None:
                expected[replica].check_complete(dict(named_tensors))
        replica.pause()

    def write(replicas: list[Replica]) -> str:
        digest = hashlib.sha256()
        for group in groups(named_tensors, bucket_bytes):
            digest.update(repr([(name, tuple(tensor.shape), tensor.dtype) for name, tensor in group]).encode())
            names.update(name for name, _ in group)
            whole = [(name, t.full_tensor() if isinstance(t, DTensor) else t) for name, t in group]
            for replica in [replica for replica in replicas if replica not in errors]:
                try:
                    if replica in expected:
                        expected[replica].check(whole)
                    replica.load(whole)
                except Exception as error:
                    errors[replica] = error  # The other ranks still need this one in their gathers.
        if not names:
            raise InputError("there are no tensors to send; was the iterator used before?")
        check_unchanged()
        return digest.hexdigest()

    def finish(replica: Replica) -> None:
        if replica in errors:
            raise errors[replica]
        if replica in expected and options.only is None:
            expected[replica].check_complete(names)
        replica.finish(version, resume=True)

    with (
        watching(named_tensors) as check_unchanged,
        Coordinator(replica_set, success=f"now have version {version}") as coordinator,
    ):
        if ready := coordinator.each(prepare):
            digests = replica_set.all_gather_or_raise(
                lambda: write([one for index, one in replica_set.replicas.items() if index in ready])
            )
            if others := [rank for rank, digest in enumerate(digests) if digest != digests[0]]:
                raise InputError(f"trainer ranks 0 and {others[0]} were given different tensors, or in another order")
            coordinator.each(finish)
    _conclude(replica_set)
    if own_rank() == 0:
        log.info(
            "Updated to version %d at level 1 in %.3f s: %d tensors", version, time.perf_counter() - start, len(names)
        )


class Updater(_control.Updater[Replica]):
    """Keeps SGLang engines up to date with `model`. Every trainer rank makes one, and calls the same methods.

    `engines` is a `Server`, a URL, an `sglang.Engine`, a Ray actor that is or holds one, or a list of them; a rank that
    has none passes None. The default `level` is 3, shard to shard, if every engine can do that, and else 2, whole
    tensors in one flat buffer.

    At level 3, `check` compares the first update with the engine's own loader, bit for bit; and with `staged`, the
    engines receive into host memory while they serve, and pause only to swap. At level 2, tensors go in groups of
    `bucket_megabytes`; with `validate` they are first compared with the headers of `checkpoint`, whose default is the
    one that the engine started from. They go through host memory, or with `cuda_ipc` stay on this process's GPU, which
    every rank of the engine must then see. `model`, `address`, `config` and `options` are as for `Sender`, but that a
    free port on rank 0 is the default address.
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
        options: Options | None = None,
    ) -> None:
        if level not in (None, 2, 3):
            raise InputError(f"the level is 2 or 3, not {level!r}; level 1 is the function update_weights")
        bucket_bytes = _bytes_of(bucket_megabytes)
        if staged and level == 2:
            raise InputError("a staged update needs level 3")
        options = options or Options()
        replica_set = _replica_set_of(engines, options, cuda_ipc)
        obstacle = next(filter(None, replica_set.ask(Replica.why_no_shards)), None)
        if obstacle and (level == 3 or staged):
            raise InputError(f"level 3 cannot be had: {obstacle}")
        chosen = level or (2 if obstacle else 3)
        if chosen == 2:
            options = replace(options, group_bytes=bucket_bytes)
        super().__init__(
            model,
            replica_set,
            level=chosen,
            check=check,
            staged=staged,
            address=address,
            config=config,
            options=options,
        )
        if obstacle and level is None:
            self._fallbacks = {EVERY_TENSOR: obstacle}
        self._checkpoint = checkpoint
        self._expected = _checkpoints(replica_set, checkpoint, validate) if chosen == 2 else {}
        self._receivers: list[Receiver] = []  # At level 2 they are here, and the Sender drives them.

    def update(self, version: int, *, asleep: bool = False, resume: bool = True) -> EngineReport:
        """Pauses the engines, writes, flushes their caches, sets `version` and resumes. With `asleep`, it also wakes
        engines that have released their memory.

        Without `resume` they stay paused, and their KV caches asleep, until `wake_up`. If one fails, the others are
        still updated. The error is then raised on every rank, and names any engine that is left paused.
        """
        self._replica_set.ask(lambda replica: replica.expect(asleep, version))
        report = super().update(version, resume=resume)
        _conclude(self._replica_set)
        return report

    def audit(self) -> Audit:
        self._replica_set.ask(Replica.expect)
        return super().audit()

    def wake_up(self) -> None:
        self._replica_set.ask(Replica.expect)
        super().wake_up()
        _conclude(self._replica_set)

    def _refresh(self, replica: Replica) -> bool:
        changed = super()._refresh(replica)
        if self._level == 2:
            replica.check_subset()
        return changed

    def _prepare(self, replica: Replica) -> None:
        if self._level == 2:  # It may have been started anew, with other arguments.
            replica.check_takes_whole_tensors(self._checkpoint)
        super()._prepare(replica)
        if self._level == 3 and not self._staged and not replica.why_no_shards():
            replica.begin()

    def _receive(self, replica: Replica, settings: WorkerConfig) -> None:
        if self._level == 3:
            replica.receive(settings)

    def _are_engines_local(self) -> bool:
        return self._level == 2 or super()._are_engines_local()

    def _open(self, address: str) -> None:
        super()._open(address)
        for index, replica in self._replica_set.replicas.items() if self._level == 2 else ():
            sink = FlatSink(replica.bucket, replica.load, self._expected.get(replica), replica.config())
            self._receivers.append(sink.receiver(self._settings(index).address, index, self._options))

    def _disconnect(self) -> bool:
        while self._receivers:
            self._receivers.pop().close()
        return super()._disconnect()
