import json
import socket
from typing import Any

HEADER_BYTES = 4
MOST_BYTES = 64 << 20


class Wire:
    """JSON objects over a socket. It never reads beyond one, since what follows the roster is not for it."""

    def __init__(self, connection: socket.socket, timeout: float) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # Nothing is said while the trainer trains, and a router may forget a silent connection.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 60)
        self.socket = connection
        self._timeout = timeout
        self._inbox = bytearray()

    def send(self, message: dict[str, Any]) -> None:
        """A failure shows at the next reading."""
        text = json.dumps(message).encode()
        self.socket.settimeout(self._timeout)
        try:
            self.socket.sendall(len(text).to_bytes(HEADER_BYTES, "little") + text)
        except OSError:
            return

    def try_receive(self) -> dict[str, Any] | None:
        """Raises OSError if the other end has gone, or says what is no message."""
        self.socket.setblocking(False)
        while (missing := self._length() - len(self._inbox)) > 0:
            try:
                chunk = self.socket.recv(min(missing, 1 << 20))
            except BlockingIOError:
                return None
            if not chunk:
                raise ConnectionError("the connection was closed")
            self._inbox += chunk
        text, self._inbox = self._inbox[HEADER_BYTES:], bytearray()
        try:
            message = json.loads(text)
        except (ValueError, RecursionError):
            message = None
        if not isinstance(message, dict):
            raise ConnectionError("a message is no JSON object")
        return message

    def _length(self) -> int:
        length = int.from_bytes(self._inbox[:HEADER_BYTES], "little") if len(self._inbox) >= HEADER_BYTES else 0
        if length > MOST_BYTES:
            raise ConnectionError(f"a message has {length} bytes")
        return HEADER_BYTES + length
