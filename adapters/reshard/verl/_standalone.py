"""The checkpoint engine, for replicas that do not share the trainer's processes.

verl has one on each trainer rank, which _manager calls, and one in a helper process beside each engine rank, which the
trainer's StandaloneClient calls.
"""

import os
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

from verl.checkpoint_engine import CheckpointEngine

from reshard import Error, InputError, Options, TensorReceiver
from reshard._control import Candidate
from reshard._engines import WorkerConfig
from reshard._errors import Failure
from reshard._rendezvous.token import token_in_environment
from reshard.sglang._client import SglangClient, routes_of
from reshard.sglang._server import Server
from reshard.sglang._transfers import FlatSink
from reshard.sglang._whole.checkpoint import Checkpoint
from reshard.verl._actor import Actor, Named, Weights
from reshard.verl._clients import StandaloneClient, StandaloneReplica
from reshard.verl._settings import Settings
from reshard.verl._updater import VerlUpdater


class StandaloneEngine(CheckpointEngine):  # type: ignore[misc, unused-ignore]
    def __init__(self, bucket_size: int, is_master: bool | None = None, **given: Any) -> None:
        self._settings = Settings.parse(bucket_size, given)
        self._replicas: list[StandaloneReplica] = []
        self._updater: VerlUpdater | None = None
        self._config: WorkerConfig | None = None
        self._receiver: Any = None
        self._sglang: SglangClient | None = None

    # verl's own manager would call these.

    def prepare(self) -> None:
        pass

    @classmethod
    def build_topology(cls, *arguments: Any) -> NoReturn:
        raise InputError("the backend reshard needs a checkpoint manager that calls verl's own update_weights")

    init_process_group = finalize = prepare

    # On a trainer rank.

    def set_replicas(self, replicas: list[StandaloneReplica], config: Any) -> float:
        """`config` is verl's for their rollout. Returns the timeout."""
        if Actor.current is None:
            raise InputError("the backend reshard needs actor_rollout_ref.model.external_lib=reshard.verl")
        if Actor.current.serves_adapters:
            raise InputError("the backend reshard sends no LoRA adapters; set actor_rollout_ref.model.lora.merge=true")
        if config.name not in ("vllm", "sglang"):
            raise InputError(f"the backend reshard updates vllm and sglang, not {config.name}; choose another backend")

        def find(level: int) -> list[Candidate]:
            make = partial(StandaloneClient, config=config, settings=self._settings, level=level)
            return [Candidate(str(one.number), False, partial(make, one), number=one.number) for one in replicas]

        if replicas != self._replicas:
            if self._updater is not None:
                self._updater.close()
            self._replicas, self._updater = replicas, VerlUpdater(config, self._settings, find, is_colocated=False)
        return self._settings.timeout

    async def send_weights(self, weights: Weights, global_steps: int | None = None) -> dict[str, Any]:
        assert self._updater is not None
        try:
            return {"failure": None, "metrics": await self._updater.write(weights, global_steps)}
        except Error as error:
            return {"failure": Failure.of(error)}

    def is_stuck(self) -> bool:
        return self._updater is not None and self._updater.is_stuck()

    # In a helper.

    def expect(self, config: WorkerConfig) -> None:
        """Comes before verl's `update_weights`, which gives its adapter what `receive_weights` yields."""
        if config != self._config:
            self.disconnect()
            # verl makes a worker group of each replica's helpers.
            rank, size, options = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), self._options(config)
            # An adapter may run a collective for each bucket, so all ranks need the same.
            receiver = partial(TensorReceiver, rank=rank, world_size=size, options=options, exactly_once=True)
            self._config, self._receiver = config, receiver(config.address, replica=config.replica)

    def receive_weights(self, global_steps: int | None = None) -> Iterator[Named]:
        for group in self._receiver.receive():
            # An adapter fills its own buckets with these, and the group's memory is used again before it is done.
            yield from ((name, tensor.clone()) for name, tensor in group)

    def receive_for_sglang(self, config: WorkerConfig, server: Server) -> None:
        """Level 2, in a replica's first helper."""
        if config != self._config or self._sglang is None:
            self.disconnect()
            client = self._sglang = SglangClient(
                routes_of(server), self._settings.options, cuda_ipc=self._settings.cuda_ipc
            )
            client.check_takes_whole_tensors(None)
            sink = FlatSink(client, Checkpoint(client.model_path))
            self._config, self._receiver = config, sink.receiver(config.address, config.replica, self._options(config))
        self._receiver.receive()
        self._sglang.post_process()

    def disconnect(self) -> None:
        if self._receiver is not None:
            self._receiver.close()
        if self._sglang is not None:
            self._sglang.disconnect()
        self._config = self._receiver = self._sglang = None

    def _options(self, config: WorkerConfig) -> Options:
        return replace(self._settings.options, token=token_in_environment() or config.token)
