from collections.abc import Collection, Mapping
from functools import partial
from typing import Any, Literal, get_args

from reshard import InputError, Options, _control
from reshard._control import Candidate, Coordinator, SenderTransfer
from reshard._control.actors import is_actor
from reshard._control.store_group import own_rank
from reshard._control.updater import listed
from reshard.vllm._client import VllmClient
from reshard.vllm._llm import ActorClient, LocalClient, is_engine, is_launched_externally
from reshard.vllm._server import ServerClient

Requests = Literal["abort", "wait", "keep"]


class Updater(_control.Updater):
    """Keeps vLLM engines up to date with `model`. Every trainer rank makes one, and calls the same methods.

    `engines` is a vllm.LLM, an AsyncLLM, a Ray actor that is or has one, the URL of a server, or a list of them. A rank
    that has none passes None. Under vLLM's executor external_launcher, every rank passes its own vllm.LLM.
    `level` is 3, shard to shard, or 2, whole tensors. At level 3, `check` compares the first update with vLLM's own
    loader, bit for bit. With `staged`, the engines receive into host memory while they serve, and pause only to swap.
    `requests` says what becomes of those in flight. The other arguments are as for `Sender`, but that a free port on
    rank 0 is the default address.
    """

    def __init__(
        self,
        model: Any,
        engines: Any,
        *,
        level: int = 3,
        check: bool = False,
        staged: bool = False,
        requests: Requests = "abort",
        address: str | None = None,
        config: Any = None,
        exclude: Collection[str] = (),
        rename: Mapping[str, str] | None = None,
        options: Options | None = None,
    ) -> None:
        if level not in (2, 3):
            raise InputError(f"the level is 2 (whole tensors) or 3 (shard to shard), not {level!r}")
        if requests not in get_args(Requests):
            raise InputError(f"requests must be one of {', '.join(get_args(Requests))}, not {requests!r}")
        options = options or Options()
        coordinator = Coordinator(partial(_candidates, listed(engines), requests, options.timeout), options.timeout)
        sending: dict[str, Any] = {"address": address, "config": config, "exclude": exclude, "rename": rename}
        transfer = SenderTransfer(
            coordinator, model, level=level, check=check, staged=staged, options=options, **sending
        )
        super().__init__(coordinator, transfer)


def _candidates(engines: list[Any], requests: Requests, timeout: float) -> list[Candidate]:
    candidates = [_candidate(engine, requests, timeout) for engine in engines]
    if len({one.key for one in candidates}) < len(candidates):
        raise InputError("an engine is listed twice")
    return candidates


def _candidate(engine: Any, requests: Requests, timeout: float) -> Candidate:
    """A server or an actor that several ranks name is one replica, and rank 0 drives it if that is among them."""
    client: VllmClient
    if isinstance(engine, str) or is_actor(engine):
        client = (ServerClient if isinstance(engine, str) else ActorClient)(engine, requests, timeout)
        key, is_shared = str(client), False
    elif is_engine(engine):
        client, is_shared = LocalClient(engine, requests, timeout), is_launched_externally(engine)
        key = "a vllm.LLM under external_launcher" if is_shared else f"{id(engine)} of rank {own_rank()}"
    else:
        raise InputError(
            f"an engine is a vllm.LLM, an AsyncLLM, a Ray actor or the URL of a server, not a {type(engine).__name__}"
        )
    return Candidate(key, own_rank() == 0, lambda: client, is_shared)
