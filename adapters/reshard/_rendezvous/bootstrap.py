"""Gives a trainer rank its end of the rendezvous. Rank 0 can pass its port on through the job's store."""

import secrets
from typing import Any

import torch.distributed as dist

from reshard._errors import Error, Failure, InputError, PeerError
from reshard._rendezvous.address import Address
from reshard._rendezvous.client import RendezvousClient
from reshard._rendezvous.server import RendezvousServer
from reshard._rendezvous.token import Token
from reshard._utils.deadline import Deadline
from reshard._utils.job_store import arrive, current_run, default_store, post, read
from reshard._utils.lifetime import ending_before_exit

Rendezvous = RendezvousServer | RendezvousClient

# How long rank 0 stays, once it has failed or is closed, for ranks that have yet to make their Senders.
LINGER_SECONDS = 10.0


def open_standalone(address: Address, rank: int, token: Token) -> Rendezvous:
    if rank == 0:
        return RendezvousServer(address, token)
    if address.port == 0:
        raise InputError(f"trainer rank {rank} needs the port that rank 0 listens at, not 0")
    return RendezvousClient(address, token)


@ending_before_exit()
def open_in_job(address: Address, token: Token, timeout: float) -> Rendezvous:
    """The ranks of the default process group learn from its store whether rank 0 got the address.

    Otherwise they would go and join whoever has it. No collective is run, so the group's own order is not disturbed,
    and rank 0 does not wait for the others.
    """
    key = f"reshard/sender/{address}/{next(current_run().counters[str(address)])}"
    try:
        if dist.get_rank() == 0:
            return _open_server(default_store(), key, address, token, min(timeout, LINGER_SECONDS))
        return _open_client(default_store(), key, address, token, timeout)
    except dist.DistError as error:
        raise PeerError(f"trainer rank 0 never joined, and the job's store is gone: {error}") from error


def _open_server(store: Any, key: str, address: Address, token: Token, linger: float) -> RendezvousServer:
    others = dist.get_world_size() - 1
    try:
        server = RendezvousServer(address, token, others, linger)
    except Error as error:
        fields: dict[str, Any] = {"failure": Failure.of(error), "readers": f"{key}/{secrets.token_hex(8)}"}

        def is_read() -> bool:
            post(store, key, fields)
            return bool(store.add(fields["readers"], 0) == others)

        Deadline(linger).until(is_read)
        raise
    post(store, key, {"port": server.address.port, "sender": server.sender_id})
    return server


def _open_client(store: Any, key: str, address: Address, token: Token, timeout: float) -> RendezvousClient:
    """A port is believed once the sender that it names has answered there."""

    def watch() -> None:
        if read(store, key).fields != fields:
            raise ConnectionAbortedError

    arrival, deadline = arrive(store), Deadline(timeout)
    for _ in deadline.tries():
        arrivals, fields = read(store, key)
        reason = f"it made no Sender for {address}"
        if "port" in fields:
            client = RendezvousClient(Address(address.host, fields["port"]), token, fields["sender"])
            if client.register(dist.get_rank(), arrival, Deadline(deadline.seconds_left, watch=watch)):
                return client
            reason += f", or cannot be reached at {client.address}"
        elif "failure" in fields:
            error = Failure(*fields["failure"]).error()
            if arrivals >= arrival:
                store.add(fields["readers"], 1)
                raise error
            reason += f", and its last try, perhaps before a restart, ended in: {error}"
    raise PeerError(f"trainer rank 0 never joined: {reason} (waited {timeout:g} s)")
