"""The checkpoint engine, for replicas that do not share the trainer's processes.

verl has one on each trainer rank, and one in a helper process beside each engine rank. It sets them up anew for every
update; the connection lasts as long as the same processes take part.
"""

import asyncio
import os
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

from verl.checkpoint_engine import CheckpointEngine
from verl.utils.net_utils import get_free_port

from reshard import InputError, Sender, TensorReceiver
from reshard.verl._actor import Actor, Named, Weights, address_on_rank_zero
from reshard.verl._route import Route, account
from reshard.verl._settings import Settings


@dataclass(frozen=True)
class Meeting:
    """One connection of the trainer with all replicas."""

    address: str
    check: bool
    why_exported: str | None
    helpers: tuple[str, ...] = ()
    replicas: int = 0


class Incoming(Iterator[Named]):
    """What a helper gives its rollout adapter. Ours go by `route`, and any other can take whole tensors."""

    def __init__(self, route: Route, why_exported: str | None, tensors: Iterator[Named]) -> None:
        self.route = route
        self.why_exported = why_exported
        self._tensors = tensors

    def __next__(self) -> Named:
        return next(self._tensors)


class StandaloneEngine(CheckpointEngine):  # type: ignore[misc, unused-ignore]
    def __init__(self, bucket_size: int, is_master: bool | None = None, **given: Any) -> None:
        self._settings = Settings.parse(bucket_size, given)
        self._is_trainer = is_master is not None
        self._is_master = is_master
        self._identity = uuid.uuid4().hex
        self._unchecked = self._settings.check
        self._meeting: Meeting | None = None
        self._replica = 0
        self._sender: Sender | None = None
        self._receiver: TensorReceiver | None = None

    def prepare(self) -> dict[str, Any]:
        if not self._is_trainer:
            # verl makes a worker group of each replica's helpers.
            return {"identity": self._identity, "is_first": int(os.environ["RANK"]) == 0}
        actor = _actor()
        if not self._is_master:
            return {}
        port, _ = get_free_port(os.environ["MASTER_ADDR"].strip("[]"))
        return {"last": self._meeting, "next": Meeting(address_on_rank_zero(port), self._unchecked, actor.why_exported)}

    @classmethod
    def build_topology(
        cls, actor_wg_world_size: int, rollout_world_size: int, metadata: list[dict[str, Any]]
    ) -> tuple[dict[str, list[Any]], dict[str, list[Any]]]:
        helpers = metadata[actor_wg_world_size:]
        identities = tuple(helper["identity"] for helper in helpers)
        replicas = [count - 1 for count in accumulate(int(helper["is_first"]) for helper in helpers)]
        meeting, fresh = metadata[0]["last"], metadata[0]["next"]
        if meeting is None or (meeting.helpers, meeting.check) != (identities, fresh.check):
            meeting = replace(fresh, helpers=identities, replicas=len(set(replicas)))
        return {"meeting": [meeting] * actor_wg_world_size}, {"meeting": [meeting] * len(helpers), "replica": replicas}

    def init_process_group(self, meeting: Meeting, replica: int = 0) -> None:
        if meeting == self._meeting:
            return
        if end := self._sender or self._receiver:
            end.close()
        self._meeting = self._sender = self._receiver = None
        if self._is_trainer and meeting.replicas:
            self._sender = _actor().sender(meeting.address, meeting.replicas, self._settings.options)
        self._meeting, self._replica = meeting, replica

    def finalize(self) -> None:
        pass

    async def send_weights(self, weights: Weights, global_steps: int | None = None) -> dict[str, float]:
        if self._sender is None:  # Every replica has been removed.
            return {}
        weights.actor.settle(weights)
        assert self._meeting
        sending = self._sender._start(global_steps or 0, range(self._meeting.replicas))
        report = await asyncio.to_thread(sending.result)
        self._unchecked = False
        return account(report) if self._is_master else {}

    def receive_weights(self, global_steps: int | None = None) -> Incoming:
        assert self._meeting
        route = Route(self._meeting.address, self._replica, self._meeting.check)
        return Incoming(route, self._meeting.why_exported, self._whole_tensors(route))

    def _whole_tensors(self, route: Route) -> Iterator[Named]:
        if self._receiver is None:
            self._receiver = TensorReceiver(
                route.address,
                rank=int(os.environ["RANK"]),
                world_size=int(os.environ["WORLD_SIZE"]),
                replica=route.replica,
                options=self._settings.options,
            )
        for group in self._receiver.receive():
            # An adapter fills its own buckets with these, and the group's memory is used again before it is done.
            yield from ((name, tensor.clone()) for name, tensor in group)


def _actor() -> Actor:
    if Actor.current is None:
        raise InputError("the backend reshard needs actor_rollout_ref.model.external_lib=reshard.verl")
    if Actor.current.serves_adapters:
        raise InputError("the backend reshard cannot send LoRA adapters; set actor_rollout_ref.model.lora.merge=true")
    return Actor.current
