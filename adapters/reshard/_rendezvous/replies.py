"""A store of texts at the rendezvous server, for engine ranks that have no other way to reply. It needs the token."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from reshard._errors import PeerError
from reshard._rendezvous.address import Address
from reshard._rendezvous.client import RendezvousClient, SilenceError, next_message
from reshard._rendezvous.token import Token
from reshard._rendezvous.wire import MalformedError, Message, Wire, checked
from reshard._utils.deadline import Deadline

DIAL_SECONDS = 30.0
MOST_REPLIES = 1 << 16
MOST_CHARACTERS = 64 << 20


class ReplyStore:
    """The server's end. When it is full, the oldest texts go, as nobody has asked for them."""

    def __init__(self) -> None:
        self._texts: dict[str, str] = {}
        self._characters = 0

    def answer(self, request: Message) -> Message:
        if "put" in request:
            self._put(checked(request["put"], str), checked(request.get("text"), str))
            return {}
        keys = checked(request.get("get"), list[str])
        if len(set(keys)) < len(keys):
            raise MalformedError("a text is asked for twice")
        missing = next((key for key in keys if key not in self._texts), None)
        return {"texts": [self._take(key) for key in keys]} if missing is None else {"missing": missing[:200]}

    def _put(self, key: str, text: str) -> None:
        if key in self._texts:
            self._take(key)
        self._texts[key] = text
        self._characters += len(key) + len(text)
        while len(self._texts) > MOST_REPLIES or self._characters > MOST_CHARACTERS:
            self._take(next(iter(self._texts)))

    def _take(self, key: str) -> str:
        text = self._texts.pop(key)
        self._characters -= len(key) + len(text)
        return text


def put(address: str, token: str | None, key: str, text: str, timeout: float) -> None:
    deadline = Deadline(min(timeout, DIAL_SECONDS))
    with _connected(address, token, deadline) as wire:
        wire.send({"put": key, "text": text}, timeout)
        next_message(wire, deadline)


def get(address: str, token: str | None, keys: Sequence[str], timeout: float) -> list[str]:
    """Waits until there is a text for each key, and takes them out."""
    with _connected(address, token, Deadline(min(timeout, DIAL_SECONDS))) as wire:
        for _ in Deadline(timeout).tries(0.0002, 0.005):
            wire.send({"get": list(keys)}, timeout)
            answer = next_message(wire, Deadline(timeout))
            if "texts" in answer:
                return checked(answer["texts"], list[str])
    raise PeerError(f"nothing was left at {address} for {answer.get('missing')} within {timeout:g} s")


@contextmanager
def _connected(address: str, token: str | None, deadline: Deadline) -> Iterator[Wire]:
    wire, _ = RendezvousClient(Address.parse(address), Token.find(token)).connect(deadline)
    with wire.socket:
        try:
            yield wire
        except SilenceError:
            raise PeerError(f"trainer rank 0 does not answer at {address}") from None
        except OSError as error:
            raise PeerError(f"trainer rank 0 has left {address}: {error}") from error
