"""Replies that are left with a sender, for engines that have no other way to answer. It takes the sender's token."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from reshard._errors import PeerError
from reshard._rendezvous.address import Address
from reshard._rendezvous.client import RendezvousClient, SilenceError, next_message
from reshard._rendezvous.token import Token
from reshard._rendezvous.wire import MOST_BYTES, Wire, checked, text_of
from reshard._utils.deadline import Deadline

DIAL_SECONDS = 30.0


def put(address: str, token: str | None, key: str, text: str, timeout: float) -> None:
    deadline = Deadline(min(timeout, DIAL_SECONDS))
    with _calling(address, token, deadline) as wire:
        wire.send({"post": key, "text": text}, timeout)
        next_message(wire, deadline, MOST_BYTES)


def get(address: str, token: str | None, keys: Sequence[str], timeout: float) -> list[str]:
    """Waits until there is a note for each key, and takes them out."""
    deadline, pause = Deadline(timeout), 0.0002
    with _calling(address, token, Deadline(min(timeout, DIAL_SECONDS))) as wire:
        while True:
            wire.send({"collect": list(keys)}, timeout)
            answer = next_message(wire, Deadline(timeout), MOST_BYTES)
            if "notes" in answer:
                return [text_of(note) for note in checked(answer["notes"], list)]
            if not deadline.has_time():
                raise PeerError(f"nothing was left at {address} for {answer.get('missing')} within {timeout:g} s")
            time.sleep(pause)
            pause = min(2 * pause, 0.005)


@contextmanager
def _calling(address: str, token: str | None, deadline: Deadline) -> Iterator[Wire]:
    wire, _ = RendezvousClient(Address.parse(address), Token.find(token)).find_host(deadline)
    with wire.socket:
        try:
            yield wire
        except SilenceError:
            raise PeerError(f"trainer rank 0 does not answer at {address}") from None
        except OSError as error:
            raise PeerError(f"trainer rank 0 has left {address}: {error}") from error
