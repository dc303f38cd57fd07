"""Trainer rank 0's end of the rendezvous: it waits until a group is complete, and tells each client who is in it."""

import errno
import itertools
import secrets
import time
import weakref
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import asdict

from reshard._errors import Error, Failure, InputError, PeerError, SystemError
from reshard._rendezvous.acceptor import Acceptor
from reshard._rendezvous.address import Address
from reshard._rendezvous.messages import SIDES, TRAINER_GROUP, JoinRequest, JoinResult, Membership
from reshard._rendezvous.token import REMEDY, Token
from reshard._utils.deadline import POLL_SECONDS, Deadline

NEW_STATUS_SECONDS = 0.1
STRAGGLER_SECONDS = 2.0


class RendezvousServer:
    """It listens at the address, and on that interface alone, from when it is made."""

    def __init__(self, address: Address, token: Token, registrations: int = 0, linger: float = 0) -> None:
        """Before it closes, it waits up to `linger` seconds until that many trainer ranks have registered."""
        self.sender_id = secrets.token_hex(16)  # Tells it from an earlier or a later one at the same address.
        try:
            self._acceptor = Acceptor(address, token, self.sender_id)
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                raise InputError(f"the address {address} is taken; reshard needs a port of its own") from error
            kind = InputError if error.errno in (errno.EADDRNOTAVAIL, errno.EACCES) else SystemError
            raise kind(f"trainer rank 0 cannot listen at {address}: {error.strerror}") from error
        self.address = Address(address.host, self._acceptor.port)
        self.close = weakref.finalize(self, self._acceptor.stop, registrations, linger)

    def join(self, request: JoinRequest, deadline: Deadline) -> JoinResult:
        acceptor, group_id = self._acceptor, request.group_id
        with acceptor.lock:
            acceptor.departed[group_id] = []
            try:
                self._wait_until_complete(request, deadline)
                clients = sorted(acceptor.waiting_in(group_id).items(), key=lambda client: client[1].first_rank)
                membership = Membership.of([request, *(other for _, other in clients)])
            except Error as error:
                # Ranks with wrong arguments start together, and those that are a moment late should hear why, too.
                if isinstance(error, InputError):
                    acceptor.lock.wait(min(STRAGGLER_SECONDS, deadline.seconds))
                failure = Failure.of(PeerError(f"{request.name} was interrupted") if deadline.is_interrupted else error)
                acceptor.reject([group_id], failure)
                if group_id != TRAINER_GROUP:
                    acceptor.cancelled[group_id] = failure
                raise
            finally:
                del acceptor.departed[group_id]
            wires = [acceptor.detach(peer) for peer, _ in clients]
            if group_id > TRAINER_GROUP:
                acceptor.refused_ip = ""
            elif group_id == TRAINER_GROUP:
                acceptor.send_status(acceptor.group_ids(), "")
        fields = asdict(membership)
        for process, wire in enumerate(wires, 1):
            wire.send({"process": process, "membership": fields}, deadline.seconds)
        # It reaches the engine by the way that the engine's last rank came.
        return JoinResult(
            request, 0, membership, membership.names, wires, wires[-1].socket.getsockname()[0] if wires else ""
        )

    def waiting_replicas(self) -> list[int]:
        """Returns the replicas whose engine ranks have all come."""
        acceptor = self._acceptor
        with acceptor.lock:
            replicas = [group_id for group_id in acceptor.group_ids() if group_id > TRAINER_GROUP]
            return [one for one in replicas if not missing_ranks(acceptor.waiting_in(one).values(), ["engine"])]

    def forget_cancellations(self) -> None:
        """Lets the groups that the last update gave up on be joined again. No trainer rank may be in an update."""
        with self._acceptor.lock:
            self._acceptor.cancelled.clear()

    def reject_all(self, error: Error) -> None:
        """Has every client that waits raise `error`."""
        with self._acceptor.lock:
            self._acceptor.reject(self._acceptor.group_ids(), Failure.of(error))

    def _wait_until_complete(self, own: JoinRequest, deadline: Deadline) -> None:
        acceptor, group_id = self._acceptor, own.group_id
        sides = ["trainer"] if group_id == TRAINER_GROUP else SIDES
        next_status = 0.0
        while True:
            if group_id in acceptor.cancelled:
                raise acceptor.cancelled[group_id].error()
            acceptor.drop_disconnected(group_id)
            requests = [own, *acceptor.waiting_in(group_id).values()]
            check_ranks(requests)
            if not (missing := missing_ranks(requests, sides)):
                return
            if acceptor.error:
                raise SystemError(f"trainer rank 0 cannot accept another rank's connection: {acceptor.error}")
            if never := missing_ranks([*requests, *acceptor.departed[group_id]], sides):
                status = f"{never} never joined {self.address}"
            else:
                status = f"{missing} joined {self.address}, but left again"
            if acceptor.refused_ip:
                status += f"; a process at {acceptor.refused_ip} was refused for its token, so perhaps {REMEDY}"
            if not deadline.has_time():
                raise PeerError(f"{status} (waited {deadline.seconds:g} s)")
            # A client's deadline may come first, and then it too can say whom it waited for.
            if time.monotonic() >= next_status:
                next_status = time.monotonic() + NEW_STATUS_SECONDS
                acceptor.send_status(acceptor.group_ids() if group_id == TRAINER_GROUP else [group_id], status)
            # A look at a large group takes a while, in which the acceptor can let nobody in.
            acceptor.lock.wait(min(POLL_SECONDS, 0.002 * len(requests)))


def check_ranks(requests: Sequence[JoinRequest]) -> None:
    for side in SIDES:
        pairs = [pair for request in requests for pair in request.ranks[side]]
        for rank, size in pairs:
            if size != pairs[0][1]:
                first, first_size = pairs[0]
                raise InputError(f"{side} rank {first} has a world_size of {first_size}, but rank {rank} has {size}")
        for rank, count in Counter(rank for rank, _ in pairs).items():
            if count > 1:
                hint = ", and each copy of the engine its own replica" if side == "engine" else ""
                raise InputError(f"{side} rank {rank} joined {count} times; give each process its own rank{hint}")


def missing_ranks(requests: Collection[JoinRequest], sides: Sequence[str]) -> str:
    """Returns a phrase such as "trainer rank 1 and engine ranks 0, 2", or "" if all have come."""
    phrases = []
    for side in sides:
        sizes = dict(pair for request in requests for pair in request.ranks[side])
        if not sizes:
            phrases.append(f"the {side}")
        elif (count := max(sizes.values()) - len(sizes)) > 0:
            first = itertools.islice((str(rank) for rank in itertools.count() if rank not in sizes), min(count, 8))
            more = f" (and {count - 8} more)" if count > 8 else ""
            phrases.append(f"{side} rank{'s' * (count > 1)} {', '.join(first)}{more}")
    return " and ".join(phrases)
