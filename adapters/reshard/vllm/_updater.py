from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from functools import partial
from typing import Any, Literal, get_args

from reshard._errors import InputError
from reshard._options import Options
from reshard._patience import in_background
from reshard._sender import Sender
from reshard._tracing import EngineReport
from reshard._trainer_ranks import Failure, default_address, own_rank, together
from reshard.vllm._controls import Local, Remote
from reshard.vllm._rank import Settings
from reshard.vllm._replica import Replica

Requests = Literal["abort", "wait", "keep"]


class Updater:
    """Keeps vLLM engines up to date with `model`. Every trainer rank makes one, and calls the same methods.

    `engines` is a vllm.LLM, the URL of a server, or a list of them. Rank 0 drives them all; other ranks may pass None.
    `level` is 3, shard to shard, or 2, whole tensors. At level 3, `check` compares the first update with vLLM's own
    loader, bit for bit. `requests` says what becomes of those in flight. `model`, `address`, `config` and `options`
    are as for `Sender`, but that a free port on rank 0 is the default address.
    """

    def __init__(
        self,
        model: Any,
        engines: Any,
        *,
        level: int = 3,
        check: bool = False,
        requests: Requests = "abort",
        address: str | None = None,
        config: Any = None,
        options: Options | None = None,
    ) -> None:
        if level not in (2, 3):
            raise InputError(f"the level is 2 (whole tensors) or 3 (shard to shard), not {level!r}")
        if requests not in get_args(Requests):
            raise InputError(f"requests must be one of {', '.join(get_args(Requests))}, not {requests!r}")
        self._model, self._config, self._options = model, config, options or Options()
        self._level, self._unchecked, self._requests = level, check and level == 3, requests
        self._replicas: list[Replica] = []
        self._sender: Sender | None = None
        self._address = address
        self._patience = 3 * self._options.timeout  # Rank 0 may spend the timeout on a call, and again on recovering.
        self._count = self._on_first_rank(lambda: self._adopt(engines))

    def update(self, version: int, *, resume: bool = True) -> EngineReport:
        """Pauses the engines and wakes their weights, writes, flushes their caches, sets `version`, and resumes.

        Without `resume` they stay paused, and their KV caches asleep, until `wake_up`. An error is raised on every
        rank, and names any engine that is left paused.
        """
        if isinstance(version, bool) or not isinstance(version, int):
            raise InputError(f"the version must be a whole number, not {version!r}")
        try:
            report = self._update(version, resume)
        except BaseException:
            self.close()
            raise
        if self._unchecked:  # That connection carries every tensor twice.
            self._unchecked = False
            self.close()
        return report

    def wake_up(self) -> None:
        """Follows an update that did not resume, once the trainer has made room for the KV caches."""
        self._agree(self._start(Replica.wake_up))

    def close(self) -> None:
        """Frees the connection. A later update connects anew."""
        sender, self._sender = self._sender, None
        if sender is not None:
            sender.close()
            wait(self._start(Replica.close))

    def __enter__(self) -> "Updater":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _adopt(self, engines: Any) -> int:
        listed = list(engines) if isinstance(engines, list | tuple) else [] if engines is None else [engines]
        if not listed:
            raise InputError("trainer rank 0 was given no engine")
        if len(set(listed)) != len(listed):
            raise InputError("an engine is listed twice")
        timeout = self._options.timeout
        self._replicas = [Replica(Remote(one, timeout) if isinstance(one, str) else Local(one)) for one in listed]
        return len(listed)

    def _update(self, version: int, resume: bool) -> EngineReport:
        if self._sender is None:
            is_local = self._on_first_rank(lambda: all([replica.is_local() for replica in self._replicas]))
            default = default_address(is_local, self._patience)  # On every rank, whichever were given an address.
            address = self._address or default
            self._sender = Sender(
                self._model, address, replicas=self._count, config=self._config, options=self._options
            )
            self._agree(self._start(partial(self._connect, self._sender.address)))
        self._agree(self._start(lambda replica: replica.pause(self._requests)))
        updates = self._start(lambda replica: replica.update(version, resume))
        try:
            report = self._sender.send(version)
        except Exception as error:
            self._sender.close()  # An engine that still waits for it gives up.
            self._agree(updates, error)
            raise
        self._agree(updates)
        return EngineReport.of(report, level=self._level, checked=self._unchecked)

    def _connect(self, address: str, replica: Replica) -> None:
        index = self._replicas.index(replica)
        replica.connect(Settings(address, index, self._level, self._unchecked, self._options.timeout))

    def _start(self, action: Callable[[Replica], None]) -> list[Future[None]]:
        """Each on a thread, since an engine's call returns only when the trainer has sent."""
        return [in_background(partial(action, replica), daemon=True) for replica in self._replicas]

    def _agree(self, work: Sequence[Future[None]], error: BaseException | None = None) -> None:
        """Waits for the engines. If one failed, or with an `error`, leaves them safe and raises on every rank."""

        def conclude() -> None:
            wait(work)
            if cause := error or next(filter(None, (future.exception() for future in work)), None):
                raise Failure.of(cause).error("".join(replica.recover() for replica in self._replicas)) from cause

        self._on_first_rank(conclude)

    def _on_first_rank(self, work: Callable[[], Any]) -> Any:
        return together(lambda: work() if own_rank() == 0 else None, self._patience)[0]
