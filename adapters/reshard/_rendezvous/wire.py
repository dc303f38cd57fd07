"""Messages of JSON over a socket, and the checks of what a peer has put in them."""

import json
import socket
from contextlib import suppress
from enum import Enum
from types import UnionType
from typing import Annotated, Any, TypeVar, get_args, get_origin

Message = dict[str, Any]
Field = TypeVar("Field")

HEADER_BYTES = 4
MOST_BYTES = 64 << 20


class MalformedError(ConnectionError):
    """The other end said what the protocol does not allow."""


class Wire:
    """JSON objects over a socket. It never reads beyond one, since what follows the membership is for C++."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # Nothing is said while the trainer trains, and a router may forget a silent connection.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 60)
        self.socket = connection
        self._inbox = bytearray()

    def send(self, message: Message, timeout: float = 0) -> None:
        """A failure shows at the next reading. A short message needs no time."""
        text = json.dumps(message).encode()
        try:
            self.socket.settimeout(timeout)
            self.socket.sendall(len(text).to_bytes(HEADER_BYTES, "little") + text, socket.MSG_NOSIGNAL)
        except OSError:
            with suppress(OSError):
                self.socket.shutdown(socket.SHUT_RDWR)

    def try_receive(self, most_bytes: int = MOST_BYTES) -> Message | None:
        """Raises OSError if the other end has gone, or says what is no message."""
        self.socket.setblocking(False)
        while (missing := self._length(most_bytes) - len(self._inbox)) > 0:
            try:
                chunk = self.socket.recv(min(missing, 1 << 20))
            except BlockingIOError:
                return None
            if not chunk:
                raise ConnectionError("the connection was closed")
            self._inbox += chunk
        text, self._inbox = self._inbox[HEADER_BYTES:], bytearray()
        return parse(text, dict)

    def _length(self, most_bytes: int) -> int:
        length = int.from_bytes(self._inbox[:HEADER_BYTES], "little") if len(self._inbox) >= HEADER_BYTES else 0
        if length > most_bytes:
            raise MalformedError(f"a message has {length} bytes")
        return HEADER_BYTES + length


def parse(text: str | bytearray, kind: type[Field]) -> Field:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise MalformedError("a message is no JSON") from error
    return checked(value, kind)


def checked(value: object, kind: type[Field]) -> Field:
    """Returns a value from JSON as a `kind`, which is checked all the way down. A bool does not pass for an int.

    A dataclass comes as an object, and any tuple as a list. `Annotated[int, least, most]` is a number in that range.
    """
    return value if type(value) is kind and kind is not str else _converted(value, kind)


def _converted(value: object, kind: Any) -> Any:
    origin, parts = get_origin(kind), get_args(kind)
    if kind is Any:
        return value
    if kind is str and isinstance(value, str):
        return value.encode(errors="replace").decode()  # JSON can spell half a surrogate pair, which C++ cannot take.
    if origin is Annotated:
        return number_of(value, *parts[1:])
    if origin is UnionType:
        return None if value is None else checked(value, parts[0])
    if origin is list or ... in parts:
        return origin(checked(item, parts[0]) for item in checked(value, list))
    if origin is dict:
        read_key = checked if parts[0] is str else parse
        return {read_key(key, parts[0]): checked(item, parts[1]) for key, item in checked(value, dict).items()}
    if issubclass(kind, Enum) and value in list(kind):
        return kind(value)
    if hasattr(kind, "__dataclass_fields__"):
        given = checked(value, dict)
        return kind(**{name: checked(given.get(name), one) for name, one in kind.__annotations__.items()})
    if issubclass(kind, tuple) and len(items := checked(value, list)) == len(kind._fields):
        return kind(*map(checked, items, kind.__annotations__.values()))
    raise MalformedError(f"a message has a {type(value).__name__} in place of a {kind.__name__}")


def number_of(value: object, least: int, most: int) -> int:
    if not least <= (number := checked(value, int)) <= most:
        raise MalformedError(f"a message has a number that is not from {least} to {most}")
    return number
