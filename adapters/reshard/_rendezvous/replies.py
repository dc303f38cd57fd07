"""Notes that are left with a sender, for engines that have no other way to answer. It takes the sender's token."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from reshard._errors import PeerError
from reshard._rendezvous.address import Address
from reshard._rendezvous.client import Guest, SilenceError, next_message
from reshard._rendezvous.token import Token
from reshard._rendezvous.wire import MOST_BYTES, Wire, checked, text_of
from reshard._utils.deadline import Patience

DIAL_SECONDS = 30.0


def post(address: str, token: str | None, key: str, text: str, timeout: float) -> None:
    patience = Patience(min(timeout, DIAL_SECONDS))
    with _calling(address, token, patience) as wire:
        wire.send({"post": key, "text": text}, timeout)
        next_message(wire, patience, MOST_BYTES)


def collect(address: str, token: str | None, keys: Sequence[str], timeout: float) -> list[str]:
    """Waits until there is a note for each key, and takes them out."""
    patience, pause = Patience(timeout), 0.0002
    with _calling(address, token, Patience(min(timeout, DIAL_SECONDS))) as wire:
        while True:
            wire.send({"collect": list(keys)}, timeout)
            answer = next_message(wire, Patience(timeout), MOST_BYTES)
            if "notes" in answer:
                return [text_of(note) for note in checked(answer["notes"], list)]
            if not patience.lasts():
                raise PeerError(f"nothing was left at {address} for {answer.get('missing')} within {timeout:g} s")
            time.sleep(pause)
            pause = min(2 * pause, 0.005)


@contextmanager
def _calling(address: str, token: str | None, patience: Patience) -> Iterator[Wire]:
    wire, _ = Guest(Address.parse(address), Token.find(token)).find_host(patience)
    with wire.socket:
        try:
            yield wire
        except SilenceError:
            raise PeerError(f"trainer rank 0 does not answer at {address}") from None
        except OSError as error:
            raise PeerError(f"trainer rank 0 has left {address}: {error}") from error
