from functools import partial
from typing import Any, Literal, get_args

from reshard import _driving
from reshard._driving.fleet import Candidate, Fleet, listed
from reshard._errors import InputError
from reshard._options import Options
from reshard._trainer_ranks import own_rank
from reshard.vllm._controls import Local, Remote
from reshard.vllm._replica import Replica

Requests = Literal["abort", "wait", "keep"]


class Updater(_driving.Updater[Replica]):
    """Keeps vLLM engines up to date with `model`. Every trainer rank makes one, and calls the same methods.

    `engines` is a vllm.LLM, the URL of a server, or a list of them. Rank 0 drives them all; other ranks may pass None.
    `level` is 3, shard to shard, or 2, whole tensors. At level 3, `check` compares the first update with vLLM's own
    loader, bit for bit. With `staged`, the engines receive into host memory while they serve, and pause only to swap.
    `requests` says what becomes of those in flight. `model`, `address`, `config` and `options` are as for `Sender`, but
    that a free port on rank 0 is the default address.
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
        options: Options | None = None,
    ) -> None:
        if level not in (2, 3):
            raise InputError(f"the level is 2 (whole tensors) or 3 (shard to shard), not {level!r}")
        if requests not in get_args(Requests):
            raise InputError(f"requests must be one of {', '.join(get_args(Requests))}, not {requests!r}")
        options = options or Options()
        fleet: Fleet[Replica] = Fleet(partial(_candidates, listed(engines), requests, options), options.timeout)
        super().__init__(
            model, fleet, level=level, check=check, staged=staged, address=address, config=config, options=options
        )


def _candidates(engines: list[Any], requests: Requests, options: Options) -> list[Candidate]:
    if own_rank() != 0:
        return []
    if not engines:
        raise InputError("trainer rank 0 was given no engine")
    if len(set(engines)) != len(engines):
        raise InputError("an engine is listed twice")
    controls = [Remote(one, options.timeout) if isinstance(one, str) else Local(one) for one in engines]
    return [Candidate(str(index), True, partial(Replica, one, requests, options)) for index, one in enumerate(controls)]
