"""The driver's side of a standalone update. It gives the trainer's ranks the replicas, and they update them."""

import asyncio
import contextlib
from typing import Any

from reshard import PeerError
from reshard._control.actors import error_from_ray
from reshard.verl._clients import StandaloneReplica
from reshard.verl._settings import BACKEND


async def update_weights(manager: Any, global_steps: int | None) -> dict[str, float]:
    """`manager` is verl's CheckpointEngineManager. Returns the metrics."""
    if not manager.replicas:
        return {}
    trainers, config = manager.actor_wg, manager.replicas[0].config
    replicas = [StandaloneReplica(one.replica_rank, list(one.servers), list(one.workers)) for one in manager.replicas]
    # verl's calls to an actor wait their turn behind a training step, so this first one has no deadline.
    timeout, *_ = await _call_engines(trainers, "set_replicas", replicas=replicas, config=config)

    ranks = [asyncio.ensure_future(call) for call in trainers.update_weights(global_steps=global_steps, mode=BACKEND)]
    watch = asyncio.ensure_future(_watch(trainers, timeout))
    await asyncio.wait([*ranks, watch], return_when=asyncio.FIRST_COMPLETED)
    watch.cancel()
    done, late = await asyncio.wait(ranks, timeout=timeout, return_when=asyncio.FIRST_EXCEPTION)
    for rank in sorted(done, key=ranks.index):
        if error := rank.exception():
            raise error_from_ray(error, f"trainer rank {ranks.index(rank)}") from error
        if failure := rank.result()["failure"]:
            raise failure.error()
    if late:
        raise PeerError(f"trainer rank {min(map(ranks.index, late))} is silent, or stuck in the update")
    return dict(ranks[0].result()["metrics"])


async def _watch(trainers: Any, timeout: float) -> None:
    """Returns once a rank is silent or stuck. If all are, none is left to say so."""
    with contextlib.suppress(Exception):
        while True:
            await asyncio.sleep(timeout / 4)
            if any(await asyncio.wait_for(_call_engines(trainers, "is_stuck"), timeout)):
                return


def _call_engines(group: Any, method: str, **arguments: Any) -> "asyncio.Future[list[Any]]":
    """The checkpoint engine on each worker of a group."""
    each = {name: [value] * group.world_size for name, value in arguments.items()}
    return asyncio.gather(*group.execute_checkpoint_engine([method] * group.world_size, **each))
