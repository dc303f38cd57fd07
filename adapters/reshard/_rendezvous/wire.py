"""Messages of JSON over a socket, and the checks of what a peer has put in them."""

import json
import re
import socket
from contextlib import suppress
from typing import Any, TypeVar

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
    """A bool does not pass for an int."""
    if type(value) is not kind:
        raise MalformedError(f"a message has a {type(value).__name__} in place of a {kind.__name__}")
    return value


def text_of(value: object) -> str:
    """JSON can spell half of a surrogate pair, which C++ cannot be given."""
    return checked(value, str).encode(errors="replace").decode()


def number_of(value: object, least: int, most: int) -> int:
    if not least <= (number := checked(value, int)) <= most:
        raise MalformedError(f"a message has a number that is not from {least} to {most}")
    return number


def bits_of(text: str, count: int) -> int:
    """A set of up to `count` things, in hexadecimal."""
    if not re.fullmatch("[0-9a-f]+", text) or (bits := int(text, 16)) >> count:
        raise MalformedError(f"a message has no set of {count} bits")
    return bits
