import errno
import json
import secrets
import selectors
import socket
import time
from contextlib import closing
from dataclasses import asdict
from datetime import timedelta
from functools import partial

import torch.distributed as dist

from reshard._errors import Error, InputError, PeerError, SystemError
from reshard._meeting.address import Address
from reshard._meeting.cards import PROTOCOL, SIGN_KEY, Card, Meeting, Roster, absentees, check_ranks
from reshard._meeting.wire import Wire
from reshard._patience import POLL_SECONDS, Patience

NEWS_SECONDS = 0.1
STRAGGLER_SECONDS = 2.0


def serve_store(listener: socket.socket, timeout: timedelta) -> dist.Store:
    """Left to itself, a store would listen on every interface."""
    ip, port = listener.getsockname()[:2]
    serve = partial(dist.TCPStore, ip, port, None, True, timeout, False, master_listen_fd=listener.detach())
    try:
        return serve()
    except NotImplementedError:  # In PyTorch 2.6, only the older server takes a socket.
        return serve(use_libuv=False)


class Host:
    """Listens at the address, and on that interface alone, from when it is made."""

    def __init__(self, address: Address, replicas: int, timeout: float) -> None:
        try:
            listener = address.listen()
            self._doors = [Address(address.host, 0).listen() for _ in range(replicas)]
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                raise InputError(f"the address {address} is taken; reshard needs a port of its own") from error
            kind = InputError if error.errno in (errno.EADDRNOTAVAIL, errno.EACCES) else SystemError
            raise kind(f"trainer rank 0 cannot listen at {address}: {error.strerror}") from error
        ip, port = listener.getsockname()[:2]
        self.address = Address(address.host, port)
        self._client = partial(dist.TCPStore, ip, port, None, False, timedelta(seconds=timeout), False)
        # It listens until its last reference goes, so no other is made: a traceback would keep one.
        self._store = serve_store(listener, timedelta(seconds=timeout))
        self._nonce = secrets.token_hex(16)
        ports = [door.getsockname()[1] for door in self._doors]
        self._store.set(SIGN_KEY, json.dumps({"protocol": PROTOCOL, "nonce": self._nonce, "ports": ports}))

    def meet(self, replica: int, card: Card, patience: Patience) -> Meeting:
        with closing(Lobby(self._doors[replica], self._nonce, card, patience.seconds)) as lobby:
            try:
                lobby.fill(patience, self.address)
                guests = sorted(lobby.guests.items(), key=lambda guest: guest[1].place)
                roster = Roster.of([card, *(card for _, card in guests)])
            except Error as error:
                lobby.turn_away(error)
                raise
            fields = asdict(roster)
            for process, (wire, _) in enumerate(guests, 1):
                lobby.see_out(wire)
                wire.send({"process": process, "roster": fields})
            return Meeting(0, roster, [wire for wire, _ in guests], self._client)

    def close(self) -> None:
        for door in self._doors:
            door.close()
        del self._store


class Lobby:
    """Those who have come through one door, until all are there."""

    def __init__(self, door: socket.socket, nonce: str, own: Card, timeout: float) -> None:
        door.setblocking(False)
        self._door = door
        self._nonce = nonce
        self._own = own
        self._timeout = timeout
        self._selector = selectors.DefaultSelector()
        self._selector.register(door, selectors.EVENT_READ)
        self._departed: list[Card] = []
        self.guests: dict[Wire, Card] = {}

    def fill(self, patience: Patience, address: Address) -> None:
        told: dict[Wire, str] = {}
        next_news = 0.0
        while True:
            while self._attend(0) and patience.lasts():
                pass
            cards = [self._own, *self.guests.values()]
            check_ranks(cards)
            if not (absent := absentees(cards)):
                return
            never = absentees([*self._departed, *cards])
            news = f"{never} never joined {address}" if never else f"{absent} joined {address}, but left again"
            if not patience.lasts():
                raise PeerError(f"{news} (waited {patience.seconds:g} s)")
            # A guest's patience may end first, and then it too can say whom it waited for.
            if time.monotonic() >= next_news:
                next_news = time.monotonic() + NEWS_SECONDS
                for wire in self.guests:
                    if told.get(wire) != news:
                        wire.send({"news": news})
                        told[wire] = news
            self._attend(POLL_SECONDS)

    def turn_away(self, error: Error) -> None:
        # Ranks with wrong arguments start together, and those that are a moment late should hear why, too.
        lingering = Patience(min(STRAGGLER_SECONDS, self._timeout) if isinstance(error, InputError) else 0)
        while lingering.lasts():
            self._attend(POLL_SECONDS)
        for wire in self.guests:
            wire.send({"error": type(error).__name__, "text": str(error)})

    def see_out(self, wire: Wire) -> None:
        self._selector.unregister(wire.socket)

    def close(self) -> None:
        for key in self._selector.get_map().values():
            if key.data:
                key.data.socket.close()
        self._selector.close()

    def _attend(self, seconds: float) -> bool:
        events = self._selector.select(seconds)
        for key, _ in events:
            if key.data:
                self._listen_to(key.data)
            else:
                self._open_door()
        return bool(events)

    def _open_door(self) -> None:
        try:
            wire = Wire(self._door.accept()[0], self._timeout)
        except (BlockingIOError, ConnectionError):
            return
        except OSError as error:
            raise SystemError(f"trainer rank 0 cannot accept another rank's connection: {error}") from error
        self._selector.register(wire.socket, selectors.EVENT_READ, wire)

    def _listen_to(self, wire: Wire) -> None:
        try:
            while (message := wire.try_receive()) is not None:
                if message.get("nonce") != self._nonce:
                    raise ValueError("it is not for this sender")
                self.guests[wire] = Card.from_json(message)
        except (OSError, ValueError):
            if wire in self.guests:
                self._departed.append(self.guests.pop(wire))
            self.see_out(wire)
            wire.socket.close()
