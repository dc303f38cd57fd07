"""A trainer rank's part in an update: it chooses the level and its transfer, and calls the Coordinator's phases."""

import asyncio
import os
import time
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch.distributed as dist
from verl.utils.device import get_device_id, get_torch_device

from reshard._control import Candidate, Coordinator, Replica, SenderTransfer, Transfer
from reshard._utils.deadline import in_background
from reshard._utils.log import log
from reshard.sglang._client import SglangClient
from reshard.sglang._transfers import GatheredTransfer, Validator, WholeTensorTransfer
from reshard.sglang._whole.checkpoint import Checkpoint
from reshard.verl._actor import Actor, Weights
from reshard.verl._clients import VerlClient
from reshard.verl._levels import Levels, is_written_by_verl, way_of
from reshard.verl._settings import Settings

T = TypeVar("T")
VerlsWrite = Callable[[], Coroutine[Any, Any, None]]


class VerlUpdater:
    """Every trainer rank has one, and calls the same methods. The event loop stays free while they wait."""

    def __init__(
        self, config: Any, settings: Settings, find: Callable[[int], Sequence[Candidate]], *, is_colocated: bool
    ) -> None:
        """`config` is verl's for the rollout. `find` gives the replicas that this rank could drive at a level."""
        self.levels = Levels(config, settings)
        self.is_under_way = False  # Between `write` and `end`.
        self._config, self._settings, self._find, self._is_colocated = config, settings, find, is_colocated
        self._validator = Validator(None, True, settings.given_options, _sglang_client_of)
        self._level: int | None = None
        self._coordinator: Coordinator | None = None
        self._transfer: SenderTransfer | None = None  # Unless verl gathers.
        self._has_checked_names = False
        self._version = 0
        self._writing = asyncio.Lock()  # The driver may give an update up, and try again, before it has ended here.

    async def write(
        self, weights: Weights, global_steps: int | None, verls_write: VerlsWrite | None = None
    ) -> dict[str, float]:
        """Returns the metrics. If verl is yet to make room for the KV cache, `end` must follow."""
        async with self._writing:
            start, self._version = time.perf_counter(), global_steps or 0
            level = await _in_thread(partial(self._begin, weights.actor))
            metrics: dict[str, float] = {"reshard/level": level}
            if (coordinator := self._coordinator) is None:  # This rank only gathers for verl.
                assert verls_write is not None
                await verls_write()
                return metrics
            for replica in coordinator.replicas.values():
                assert isinstance(replica.client, VerlClient)
                replica.client.global_steps = global_steps
            transfer = self._transfer_for(coordinator, level, weights, verls_write)
            if report := await _in_thread(partial(coordinator.write, self._version, transfer)):
                sizes = await _in_thread(partial(coordinator.all_gather, lambda: report.bytes_sent))
                metrics = replace(report, bytes_sent=sum(sizes)).metrics()
            elif not coordinator.failures and dist.get_rank() == 0:
                seconds = time.perf_counter() - start
                log.info("Updated to version %s %s in %.3f s", global_steps, way_of(level), seconds)
            # After a failure in verl's transfer the other ranks may be waiting in a gather, and never come to `end`.
            is_left_alone = coordinator.failures and isinstance(transfer, _VerlsTransfer)
            self.is_under_way = self._is_colocated and self._config.free_cache_engine and not is_left_alone
            if not self.is_under_way:
                await self.end()
            return metrics

    async def end(self) -> None:
        """Raises for the replicas that have failed, once the others serve."""
        assert self._coordinator is not None
        self.is_under_way = False
        if self._is_colocated:  # Standalone replicas have resumed, each at its own pace.
            await _in_thread(self._coordinator.resume)
        self._coordinator.end(f"now have version {self._version}")

    def is_stuck(self) -> bool:
        sender = None if self._transfer is None else self._transfer.sender
        return sender is not None and sender.is_stuck()

    def close(self) -> None:
        if self._transfer is not None:
            self._transfer.close()
        self._level = self._coordinator = self._transfer = None

    def _begin(self, actor: Actor) -> int:
        """Returns the level. If an engine tells that it cannot have that, this begins again at a lower one."""
        if self._level is None:
            level = self.levels.choose(actor.hf_config, actor.why_exported, is_colocated=self._is_colocated)
            self._open(actor, level)
            self._level = level
        why = self._coordinator and self._coordinator.begin(resume=not self._is_colocated)
        if why and not self.levels.unsupported_reason:
            self.levels.unsupported_reason = why
            self.close()
            return self._begin(actor)
        return self._level

    def _open(self, actor: Actor, level: int) -> None:
        settings, options, candidates = self._settings, self._settings.options, self._find(level)
        # In verl's own transfer a rank that fails leaves the others in a gather, so ranks cannot agree on anything.
        is_alone = self._is_colocated and is_written_by_verl(level, self._config)
        if is_alone and not candidates:
            return
        coordinator = Coordinator(lambda: candidates, settings.timeout, audits=settings.audit, is_alone=is_alone)
        self._coordinator = coordinator
        if self._is_colocated and level < 2:
            return
        spans_hosts = dist.get_world_size() > int(os.environ["RAY_LOCAL_WORLD_SIZE"])
        if self._is_colocated and spans_hosts and not settings.has_chosen_fan_out:
            options = replace(options, fan_out=True)  # Or each connection would have an NCCL communicator, in turn.
        if self._is_colocated and level == 2 and self._config.name == "sglang":
            self._transfer = WholeTensorTransfer(
                coordinator, actor.source, self._validator, options, config=actor.hf_config
            )
        else:
            staged = settings.staged and not self._is_colocated  # A colocated replica serves nothing meanwhile.
            flags: dict[str, Any] = {"check": settings.check and level == 3, "staged": staged}
            self._transfer = SenderTransfer(
                coordinator, actor.source, level=level, options=options, config=actor.hf_config, **flags
            )

    def _transfer_for(
        self, coordinator: Coordinator, level: int, weights: Weights, verls_write: VerlsWrite | None
    ) -> Transfer:
        if self._transfer is not None:
            weights.actor.prepare_to_send(weights)
            return self._transfer
        if is_written_by_verl(level, self._config):
            assert verls_write is not None
            return _VerlsTransfer(verls_write)
        if not self._has_checked_names:  # An iterator shows a wrong tensor only when others have been written.
            tensors, path = weights.describe(), weights.actor.model_path
            coordinator.all_gather(lambda: Checkpoint(path).check_all(tensors) if coordinator.replicas else None)
            self._has_checked_names = True
        group_bytes = self._config.checkpoint_engine.update_weights_bucket_megabytes << 20
        return GatheredTransfer(coordinator, self._validator, weights, group_bytes)


class _VerlsTransfer(Transfer):
    """verl's adapter gathers and writes, on the event loop."""

    def __init__(self, write: VerlsWrite) -> None:
        self._write, self._loop = write, asyncio.get_running_loop()

    def start(self, version: int, replicas: Sequence[int]) -> None:
        asyncio.run_coroutine_threadsafe(self._write(), self._loop).result()

    def deliver(self, replica: Replica, started: Future[None]) -> None:
        started.result()


def _sglang_client_of(replica: Replica) -> SglangClient:
    assert isinstance(replica.client, VerlClient) and isinstance(replica.client.engine, SglangClient)
    return replica.client.engine


async def _in_thread(work: Callable[[], T]) -> T:
    """Unlike asyncio's own threads, it has this one's device and streams."""
    device = get_device_id()

    def on_device() -> T:
        get_torch_device().set_device(device)
        return work()

    return await asyncio.shield(asyncio.wrap_future(in_background(on_device, daemon=True)))
