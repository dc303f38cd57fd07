import json
import select
import socket
import time
from dataclasses import asdict
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from reshard._errors import Error, InputError, PeerError, SystemError
from reshard._meeting.address import Address
from reshard._meeting.cards import PROTOCOL, SIGN_KEY, Card, Meeting, Roster
from reshard._meeting.wire import Wire
from reshard._patience import POLL_SECONDS, Patience

ERRORS = {kind.__name__: kind for kind in (InputError, PeerError, SystemError)}


class Guest:
    def __init__(self, address: Address) -> None:
        self.address = address

    def meet(self, replica: int, card: Card, patience: Patience) -> Meeting:
        store, sign = self._find_host(patience)
        if sign.get("protocol") != PROTOCOL:
            raise InputError(
                f"the sender at {self.address} speaks protocol {sign.get('protocol')}, and this process {PROTOCOL}; "
                "install the same release of reshard on both sides"
            )
        if replica >= len(sign["ports"]):
            raise InputError(f"there is no replica {replica}: the sender at {self.address} has {len(sign['ports'])}")
        door = Address(self.address.host, sign["ports"][replica])
        connection = dial(door, patience)
        if connection is None:
            raise PeerError(f"the sender at {self.address} cannot be reached at its second port, {door.port}")
        try:
            wire = Wire(connection, patience.seconds)
            wire.send({"nonce": sign["nonce"], **asdict(card)})
            answer = self._await_roster(wire, card, patience)
        except BaseException:
            connection.close()
            raise
        return Meeting(answer["process"], Roster(**answer["roster"]), [wire], lambda: store)

    def close(self) -> None:
        pass

    def _find_host(self, patience: Patience) -> tuple[dist.Store, dict[str, Any]]:
        while True:
            trouble: Error = PeerError(
                f"trainer rank 0 never joined: nothing listens at {self.address} (waited {patience.seconds:g} s)"
            )
            # PyTorch would wait for the host as well, but with a page of warnings, and deaf to Ctrl-C.
            if probe := dial(self.address, patience):
                with probe:
                    ip = probe.getpeername()[0]
                if found := self._read_sign(ip, patience):
                    return found
                trouble = InputError(f"the address {self.address} is taken by something other than a reshard sender")
            if not patience.lasts():
                raise trouble
            time.sleep(POLL_SECONDS)

    def _read_sign(self, ip: str, patience: Patience) -> tuple[dist.Store, dict[str, Any]] | None:
        # A call that is left behind must not return just as the interpreter shuts down, which would abort it.
        timeout = timedelta(seconds=patience.seconds + 60)

        def read() -> tuple[dist.Store, dict[str, Any]] | None:
            store = dist.TCPStore(ip, self.address.port, None, False, timeout, False)
            return (store, json.loads(store.get(SIGN_KEY))) if patience.until(lambda: store.check([SIGN_KEY])) else None

        try:
            return patience.call(read)
        except (RuntimeError, ValueError):
            return None

    def _await_roster(self, wire: Wire, card: Card, patience: Patience) -> dict[str, Any]:
        news = f"the trainer at {self.address} never joined: it has not called send(), or already has a {card.name}"
        poller = select.poll()
        poller.register(wire.socket, select.POLLIN)
        while True:
            try:
                message = wire.try_receive()
            except OSError as error:
                raise PeerError(f"trainer rank 0 left {self.address} before all ranks had joined: {error}") from error
            if message is None:
                if not patience.lasts():
                    raise PeerError(f"{news} (waited {patience.seconds:g} s)")
                poller.poll(POLL_SECONDS * 1000)
            elif "error" in message:
                raise ERRORS[message["error"]](message["text"])
            elif "news" in message:
                news = message["news"]
            else:
                return message


def dial(address: Address, patience: Patience) -> socket.socket | None:
    for ip in address.resolve():
        try:
            connection = socket.create_connection((ip, address.port), min(patience.seconds, 10))
        except OSError:
            continue
        # Dialling a free port of one's own host can reach the very socket that dials.
        if connection.getsockname() != connection.getpeername():
            return connection
        connection.close()
    return None
