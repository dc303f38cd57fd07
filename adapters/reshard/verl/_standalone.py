"""The checkpoint engine, for replicas that do not share the trainer's processes.

verl has one on each trainer rank, and one in a helper process beside each engine rank. _manager tells them what to do.
"""

import asyncio
import os
import socket
from collections.abc import Iterator
from typing import Any, NoReturn

from verl.checkpoint_engine import CheckpointEngine

from reshard import Error, InputError, Sender, TensorReceiver
from reshard._errors import Failure
from reshard.verl._actor import Actor, Named, Weights
from reshard.verl._route import Order, Route, Status
from reshard.verl._settings import Settings


class Incoming(Iterator[Named]):
    """What a helper gives its rollout adapter. Ours go by `order`, and verl's own code can take whole tensors."""

    def __init__(self, order: Order, tensors: Iterator[Named]) -> None:
        self.order = order
        self.why_exported = order.why_exported
        self.status = Status(0)  # Ours put theirs here.
        self._tensors = tensors

    def __next__(self) -> Named:
        return next(self._tensors)


class StandaloneEngine(CheckpointEngine):  # type: ignore[misc, unused-ignore]
    def __init__(self, bucket_size: int, is_master: bool | None = None, **given: Any) -> None:
        self._settings = Settings.parse(bucket_size, given)
        self._is_trainer = is_master is not None
        self._sender: Sender | None = None
        self._replicas = 0
        self._incoming: Incoming | None = None
        self._receiver: tuple[Route, TensorReceiver] | None = None

    @classmethod
    def build_topology(cls, *arguments: Any) -> NoReturn:
        raise InputError("the backend reshard needs a checkpoint manager that calls verl's own update_weights")

    def finalize(self) -> None:
        pass

    # On a trainer rank.

    def prepare(self) -> str | None:
        """Refuses a trainer that cannot send, before any replica is paused."""
        return _actor().why_exported if self._is_trainer else None

    def init_process_group(self, replicas: int, hosts: set[str]) -> tuple[str, str]:
        """Begins a new connection to replicas on these hosts, and returns its address and token."""
        sender, self._sender = self._sender, None
        if sender is not None:
            sender.close()
        self._sender, token = _actor().listen(
            replicas, self._settings.options, engines_are_local=hosts == {self.host()}
        )
        self._replicas = replicas
        return self._sender.address, token

    async def send_weights(self, weights: Weights, global_steps: int | None = None) -> dict[str, Any]:
        assert self._sender is not None
        try:
            weights.actor.settle(weights)
        except Exception:
            self._sender.close()  # The replicas are waiting.
            raise
        sending = self._sender.start(global_steps or 0, range(self._replicas))
        try:
            return {"report": await asyncio.to_thread(sending.result), "failures": {}}
        except Error:
            failures = {}
            for replica in range(self._replicas):
                try:
                    sending.result_of(replica)
                except Error as error:
                    failures[replica] = Failure.of(error)
            return {"failures": failures}

    def is_stuck(self) -> bool:
        return self._sender is not None and self._sender.is_stuck()

    def give_up(self, replica: int) -> None:
        assert self._sender is not None
        self._sender.interrupt(replica)

    # In a helper.

    def expect(self, order: Order) -> None:
        self._incoming = Incoming(order, self._whole_tensors(order.route))

    def receive_weights(self, global_steps: int | None = None) -> Incoming:
        assert self._incoming is not None
        return self._incoming

    def host(self) -> str:
        return socket.gethostname()

    def status(self) -> Status:
        return self.receive_weights().status

    def _whole_tensors(self, route: Route) -> Iterator[Named]:
        if self._receiver is None or self._receiver[0] != route:
            if self._receiver is not None:
                self._receiver[1].close()
            # verl makes a worker group of each replica's helpers.
            rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
            options = route.options(self._settings.options)
            # An adapter may run a collective for each bucket, so all ranks need the same.
            receiver = TensorReceiver(
                route.address, rank=rank, world_size=size, replica=route.replica, exactly_once=True, options=options
            )
            self._receiver = route, receiver
        for group in self._receiver[1].receive():
            # An adapter fills its own buckets with these, and the group's memory is used again before it is done.
            yield from ((name, tensor.clone()) for name, tensor in group)


def _actor() -> Actor:
    if Actor.current is None:
        raise InputError("the backend reshard needs actor_rollout_ref.model.external_lib=reshard.verl")
    if Actor.current.serves_adapters:
        raise InputError("the backend reshard cannot send LoRA adapters; set actor_rollout_ref.model.lora.merge=true")
    return Actor.current
