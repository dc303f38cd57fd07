"""The trainer's side: the updates of levels 1, 2 and 3."""

import hashlib
import logging
import uuid
from collections.abc import Collection, Iterable
from concurrent.futures import wait
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from reshard._errors import InputError
from reshard._options import Options
from reshard._patience import in_background
from reshard._receiver import Receiver
from reshard._report import Report
from reshard._sender import Sender
from reshard._tracing import EngineReport
from reshard._trainer_ranks import default_address, own_rank
from reshard.sglang._checkpoint import Checkpoint
from reshard.sglang._flat import FlatSink
from reshard.sglang._fleet import Fleet
from reshard.sglang._groups import groups
from reshard.sglang._replica import Replica

_log = logging.getLogger("reshard")


def _checkpoints(fleet: Fleet, path: str | Path | None, validate: bool) -> dict[Replica, Checkpoint]:
    found: dict[Replica, Checkpoint] = {}
    if validate:
        fleet.each(lambda replica: found.update({replica: replica.checkpoint(path)}))
    return found


def update_weights(
    named_tensors: Iterable[tuple[str, torch.Tensor]],
    engines: Any,
    version: int,
    *,
    bucket_megabytes: float = 512,
    asleep: bool = False,
    checkpoint: str | Path | None = None,
    validate: bool = True,
    options: Options | None = None,
) -> None:
    """Level 1: sends whole tensors or DTensors under their hub names, with one call to each engine for each group.

    Every trainer rank calls it with the same tensors in the same order. The other arguments are as for `Updater`.
    """
    options = options or Options()
    fleet = Fleet(engines, options)
    expected = _checkpoints(fleet, checkpoint, validate)

    def check_all(wanted: Checkpoint) -> None:
        tensors = dict(named_tensors)
        wanted.check_all(tensors) if options.only is None else wanted.check(tensors.items())

    if isinstance(named_tensors, Collection):  # An iterator shows its tensors only once.
        fleet.together(lambda: list(map(check_all, expected.values())))

    def write() -> str:
        names: set[str] = set()
        digest = hashlib.sha256()
        error = None
        for group in groups(named_tensors, int(bucket_megabytes * (1 << 20))):
            digest.update(repr([(name, tuple(tensor.shape), tensor.dtype) for name, tensor in group]).encode())
            names.update(name for name, _ in group)
            whole = [(name, t.full_tensor() if isinstance(t, DTensor) else t) for name, t in group]
            try:
                for wanted in expected.values():
                    wanted.check(whole)
                for replica in fleet.replicas.values() if error is None else ():
                    replica.load(whole)
            except Exception as caught:
                error = error or caught  # The other ranks still need this one in their gathers.
        if error is not None:
            raise error
        if not names:
            raise InputError("there are no tensors to send; was the iterator used before?")
        for wanted in expected.values() if options.only is None else ():
            wanted.check_complete(names)
        return digest.hexdigest()

    with fleet.updating(version, asleep):
        digests = fleet.together(write)
        if others := [rank for rank, digest in enumerate(digests) if digest != digests[0]]:
            raise InputError(f"trainer ranks 0 and {others[0]} were given different tensors, or in another order")


class Updater:
    """Keeps SGLang engines up to date with `model`. Every trainer rank makes one, and calls the same methods.

    `engines` is a `Server`, a URL, an `sglang.Engine`, or a list of them; a rank that has none passes None. The
    default `level` is 3, shard to shard, if every engine can do that, and else 2, whole tensors in one flat buffer.

    At level 3, `check` compares the first update with the engine's own loader, bit for bit. At level 2, tensors go in
    groups of `bucket_megabytes`; with `validate` they are first compared with the headers of `checkpoint`, whose
    default is the one that the engine started from. `model`, `address`, `config` and `options` are as for `Sender`,
    but that a free port on rank 0 is the default address.
    """

    def __init__(
        self,
        model: Any,
        engines: Any,
        *,
        level: int | None = None,
        check: bool = False,
        bucket_megabytes: float = 256,
        checkpoint: str | Path | None = None,
        validate: bool = True,
        address: str | None = None,
        config: Any = None,
        options: Options | None = None,
    ) -> None:
        if level not in (None, 2, 3):
            raise InputError(f"the level is 2 or 3, not {level!r}; level 1 is the function update_weights")
        if bucket_megabytes <= 0:
            raise InputError(f"bucket_megabytes must be greater than 0, got {bucket_megabytes}")
        self._model, self._config = model, config
        self._options = options or Options()
        self._fleet = Fleet(engines, self._options)
        obstacle = next(filter(None, self._fleet.each(Replica.why_no_shards)), None)
        if obstacle and level == 3:
            raise InputError(f"level 3 cannot be had: {obstacle}")
        self._level = level or (2 if obstacle else 3)
        self._fallbacks = {"*": obstacle} if obstacle and level is None else {}
        if self._fallbacks and own_rank() == 0:
            _log.warning("Sending whole tensors (level 2), since %s", obstacle)
        self._unchecked = check and self._level == 3
        self._expected = _checkpoints(self._fleet, checkpoint, validate and self._level == 2)
        if self._level == 2:
            self._options = replace(self._options, group_bytes=max(1, int(bucket_megabytes * (1 << 20))))
        self._sender: Sender | None = None
        self._receivers: list[Receiver] = []
        is_local = self._level == 2 or all(replica.is_local for replica in self._fleet.replicas.values())
        default = default_address(is_local, self._options.timeout)  # On every rank, whichever were given an address.
        self._address = address or default
        self._connection = ""

    def update(self, version: int, *, asleep: bool = False, resume: bool = True) -> EngineReport:
        """Pauses the engines, writes, flushes their caches, sets `version` and resumes. With `asleep`, it also wakes
        engines that have released their memory. An error is raised on every rank, and names any engine left paused.

        Without `resume` the engines stay paused, and their KV caches asleep, until `wake_up`.
        """
        reports: list[Report] = []
        try:
            with self._fleet.updating(version, asleep, resume) as changed:
                if changed or self._sender is None:
                    self._connect()
                self._fleet.together(lambda: reports.append(self._write(version)))
        except BaseException:
            self.close()
            raise
        checked, self._unchecked = self._unchecked, False
        if checked:  # That connection carries every tensor twice.
            self.close()
        return EngineReport.of(reports[0], level=self._level, checked=checked, fallbacks=self._fallbacks)

    def wake_up(self) -> None:
        """Follows an update that did not resume, once the trainer has made room for the KV caches."""
        self._fleet.each(Replica.resume)

    def close(self) -> None:
        """Frees the connection and its memory. A later update connects anew."""
        for receiver in self._receivers:
            receiver.close()
        if self._sender is not None:
            self._sender.close()
        self._sender, self._receivers = None, []
        for replica in self._fleet.replicas.values():
            replica.bucket.free()

    def __enter__(self) -> "Updater":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _connect(self) -> None:
        self.close()
        fleet, options = self._fleet, self._options
        if self._level == 3 and (obstacle := next(filter(None, fleet.each(Replica.why_no_shards)), None)):
            raise InputError(f"level 3 cannot be had any more: {obstacle}")
        address, self._connection = fleet.together(lambda: (self._address, uuid.uuid4().hex))[0]

        def make() -> None:
            self._sender = Sender(self._model, address, replicas=fleet.size, config=self._config, options=options)
            for index, replica in fleet.replicas.items() if self._level == 2 else ():
                sink = FlatSink(replica, self._expected.get(replica))
                self._receivers.append(Receiver(sink, self._sender.address, replica=index, options=options))

        fleet.together(make)

    def _write(self, version: int) -> Report:
        sender = self._sender
        assert sender is not None
        failures: list[Exception] = []

        def receive(index: int, replica: Replica) -> None:
            def give_up(error: Exception) -> None:
                failures.append(error)
                sender._links[index].interrupt()  # Or it might wait out its timeout for ranks that will never come.

            replica.receive_shards(
                sender.address, index=index, check=self._unchecked, connection=self._connection, give_up=give_up
            )

        replicas = self._fleet.replicas if self._level == 3 else {}
        calls = [in_background(partial(receive, *replica), daemon=True) for replica in replicas.items()]
        try:
            report = sender.send(version)
        except Exception as error:
            wait(calls)  # They learn whether the engines were written to.
            if failures:
                raise failures[0] from error
            raise
        for call in calls:
            call.result()
        return report
