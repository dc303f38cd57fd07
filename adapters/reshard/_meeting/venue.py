import itertools
import json
from collections import defaultdict
from collections.abc import Iterator

import torch.distributed as dist

from reshard._errors import Error, InputError, PeerError
from reshard._meeting.address import Address
from reshard._meeting.guest import Guest
from reshard._meeting.host import Host
from reshard._meeting.token import Token
from reshard._patience import Patience
from reshard._trainer_ranks import Failure

Venue = Host | Guest

FAREWELL_SECONDS = 10.0

_senders_made: defaultdict[Address, Iterator[int]] = defaultdict(itertools.count)


def open_alone(address: Address, rank: int, token: Token) -> Venue:
    if rank == 0:
        return Host(address, token)
    if address.port == 0:
        raise InputError(f"trainer rank {rank} needs the port that rank 0 listens at, not 0")
    return Guest(address, token)


def open_together(address: Address, token: Token, timeout: float) -> Venue:
    """For a trainer that is the default process group. Its ranks learn from its store whether rank 0 got the address.

    Otherwise they would go and join whoever has it. No collective is run, so the group's own order is not disturbed.
    """
    store = dist.distributed_c10d._get_default_store()
    entry = f"reshard/{address}/{next(_senders_made[address])}"
    if dist.get_rank() == 0:
        try:
            host = Host(address, token)
        except Error as error:
            store.set(entry, json.dumps({"failure": Failure.of(error)}))
            # The store may end with this process.
            Patience(min(timeout, FAREWELL_SECONDS)).until(
                lambda: store.add(f"{entry}/read", 0) == dist.get_world_size() - 1
            )
            raise
        store.set(entry, json.dumps({"port": host.address.port, "sender": host.sender}))
        return host

    try:
        if not Patience(timeout).until(lambda: store.check([entry])):
            raise PeerError(f"trainer rank 0 never joined: it made no Sender for {address} (waited {timeout:g} s)")
        notice = json.loads(store.get(entry))
        store.add(f"{entry}/read", 1)
    except dist.DistError as error:
        raise PeerError(f"trainer rank 0 never joined, and the job's store is gone: {error}") from error
    if "failure" in notice:
        raise Failure(*notice["failure"]).error()
    return Guest(Address(address.host, notice["port"]), token, notice["sender"])
