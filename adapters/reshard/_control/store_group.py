"""What the trainer's ranks settle among themselves when they drive an engine."""

import json
import os
import socket
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from reshard._errors import Failure, InputError, PeerError
from reshard._rendezvous.address import Address
from reshard._rendezvous.token import REMEDY, new_token, token_in_environment
from reshard._utils.deadline import Deadline
from reshard._utils.job_store import arrive, current_run, default_store, post, read
from reshard._utils.lifetime import ending_before_exit

RUN = "reshard/run"  # Its name sets the keys of these ranks apart from those of the ranks before a restart.


class RankGoneError(PeerError):
    """The trainer's ranks can no longer agree on anything, so each recovers its own engines."""


def own_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def all_gather_or_raise(work: Callable[[], object], timeout: float) -> list[Any]:
    """Runs `work` on every rank. Returns all their results as JSON gives them back, or raises the first failure on all.

    It goes through the job's store, so it needs no device and leaves the order of collectives alone. `timeout` is how
    long a rank that has finished waits for the others.
    """
    cause = None
    try:
        text = json.dumps([work(), None])
    except Exception as error:
        text, cause = json.dumps([None, Failure.of(error)]), error
    outcomes = json.loads(_gather(text, timeout))
    for rank, (_, failure) in enumerate(outcomes):
        if failure:
            raise Failure(*failure).error() from (cause if rank == own_rank() else None)
    return [result for result, _ in outcomes]


def default_address(engines_are_local: bool, timeout: float) -> str:
    """A free port of rank 0, which other hosts can reach only if they need to. Every rank calls it.

    A rank says whether the engines that it drives, if any, are wholly on its own host.
    """
    answers = all_gather_or_raise(
        lambda: (socket.gethostname(), os.environ.get("MASTER_ADDR"), engines_are_local), timeout
    )
    name, master, _ = answers[0]
    if all(host == name and is_local for host, _, is_local in answers):
        return "127.0.0.1:0"
    host = name if master in (None, "", "localhost", "127.0.0.1", "::1") else master
    return str(Address(host.strip("[]"), 0))


def job_token(given: str | None, timeout: float) -> str:
    """The token that was given, or the environment's, or else a new one that all ranks share. Every rank calls it."""
    has_own = all_gather_or_raise(lambda: bool(given or token_in_environment()), timeout)
    if any(has_own) and not all(has_own):
        ranks = has_own.index(True), has_own.index(False)
        raise InputError(f"trainer rank {ranks[0]} has a token, but rank {ranks[1]} has none; {REMEDY}")
    token = given or token_in_environment() or new_token()
    if any(has_own) or len(has_own) == 1:
        return token
    # Anyone who can reach the store can read it, so this alone goes by the process group.
    device = "cpu" if "cpu:" in dist.get_backend_config() else "cuda"
    characters = torch.tensor(list(token.encode()), dtype=torch.uint8, device=device)
    try:
        dist.broadcast(characters, 0)
    except RuntimeError as error:
        raise RankGoneError(f"the trainer's ranks could not share a token: {error}") from error
    return bytes(characters.tolist()).decode()


@ending_before_exit()
def _gather(text: str, timeout: float) -> str:
    """Joins every rank's JSON into a list."""
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return f"[{text}]"
    store, run, rank = default_store(), current_run(), dist.get_rank()
    call = next(run.counters["together"])
    others = range(1, dist.get_world_size())

    def post_name() -> None:
        if not run.is_known_to_all:
            post(store, RUN, {"name": run.name})

    try:
        run.name = run.name or _name_of_run(store, 1.75 * timeout)
        key = f"reshard/together/{run.name}/{call}"
        if rank == 0:
            late = _wait(store, key, others, timeout, post_name)
            run.is_known_to_all |= not late
            texts = [] if late else [text, *(store.get(f"{key}/{other}").decode() for other in others)]
        else:
            store.set(f"{key}/{rank}", text)
            late, texts = _wait(store, key, [0], 1.75 * timeout), []  # Rank 0 knows better who is late.
        # The first outcome holds for all, even for a rank that wakes up later. So their calls stay in step.
        outcome = str(store.compare_set(f"{key}/0", "", str(late[0]) if late else f"[{','.join(texts)}]").decode())
        if outcome.isdigit():
            raise RankGoneError(
                f"trainer rank {outcome} is gone, or did not take part in the update within {timeout:g} s"
            )
        if rank != 0:
            store.set(f"{key}/read/{rank}", "")
        # The store may end with this process, and must not grow with every update.
        elif not _wait(store, f"{key}/read", others, timeout / 2):
            for name in ("0", *map(str, others), *(f"read/{other}" for other in others)):
                store.delete_key(f"{key}/{name}")
        return outcome
    except dist.DistError as error:
        raise RankGoneError(f"the trainer's store is gone: {error}") from error


def _name_of_run(store: Any, timeout: float) -> str:
    arrival = arrive(store)
    if not Deadline(timeout).until(lambda: read(store, RUN).arrivals >= arrival):
        raise RankGoneError(f"trainer rank 0 is gone, or did not take part in the update within {timeout:g} s")
    return str(read(store, RUN).fields["name"])


def _wait(
    store: Any, prefix: str, ranks: Sequence[int], timeout: float, meanwhile: Callable[[], None] = lambda: None
) -> list[int]:
    """Returns the ranks that are late. The store's own wait ignores Ctrl-C."""
    for _ in Deadline(timeout).tries(0.0001, 0.005):
        if store.check([f"{prefix}/{rank}" for rank in ranks]):
            return []
        meanwhile()
    return [rank for rank in ranks if not store.check([f"{prefix}/{rank}"])]
