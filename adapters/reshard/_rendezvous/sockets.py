"""Every socket of the package is opened here, so that no forked process has it."""

import errno
import http.client
import os
import select
import socket
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from reshard._core import keep_from_forks
from reshard._errors import SystemError
from reshard._rendezvous.address import Address
from reshard._utils.deadline import POLL_SECONDS, Deadline

_opening = threading.RLock()
os.register_at_fork(before=_opening.acquire, after_in_parent=_opening.release, after_in_child=_opening.release)


def listen(address: Address) -> socket.socket:
    """On that interface alone. It does not block."""
    ip = address.resolve()[0]
    listener = _opened(lambda: socket.create_server((ip, address.port), family=_family(ip), backlog=socket.SOMAXCONN))
    listener.setblocking(False)
    return listener


def accept(listener: socket.socket) -> socket.socket:
    return _opened(lambda: listener.accept()[0])


def pair() -> tuple[socket.socket, socket.socket]:
    with _opening:
        one, other = socket.socketpair()
        return _opened(lambda: one), _opened(lambda: other)


def dial(ip: str, port: int, deadline: Deadline) -> socket.socket:
    """Raises OSError if the other end cannot be reached, and SystemError if this process has met a limit."""
    try:
        connection = _opened(lambda: socket.socket(_family(ip)))
    except OSError as error:
        if error.errno == errno.EAFNOSUPPORT:
            raise
        raise SystemError(f"cannot open a socket to {Address(ip, port)}: {error.strerror}") from error
    try:
        _connect(connection, ip, port, deadline)
    except BaseException:
        connection.close()
        raise
    return connection


def http_connection(host: str, port: int | None, timeout: float, *, secure: bool) -> http.client.HTTPConnection:
    """It connects at the first request."""
    connection = (http.client.HTTPSConnection if secure else http.client.HTTPConnection)(host, port, timeout=timeout)
    connection._create_connection = _create_connection  # type: ignore[attr-defined]
    return connection


def _create_connection(address: tuple[str, int], timeout: float, source: None) -> socket.socket:
    """This does what the standard library's does, which would hold up forks until it has connected."""
    failure = OSError(f"{address[0]} has no address")
    for family, kind, protocol, _, place in socket.getaddrinfo(*address, type=socket.SOCK_STREAM):
        with ExitStack() as stack:
            try:
                connection = stack.enter_context(_opened(partial(socket.socket, family, kind, protocol)))
                connection.settimeout(timeout)
                connection.connect(place)
            except OSError as error:
                failure = error
            else:
                stack.pop_all()
                return connection
    raise failure


def _connect(connection: socket.socket, ip: str, port: int, deadline: Deadline) -> None:
    connection.setblocking(False)
    poller = select.poll()
    poller.register(connection, select.POLLOUT)
    if (code := connection.connect_ex((ip, port))) == errno.EINPROGRESS:
        while not poller.poll(POLL_SECONDS * 1000):
            if not deadline.has_time():
                raise TimeoutError(f"no answer within {deadline.seconds:g} s")
        code = connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
    # Dialling a free port of one's own host can reach the very socket that dials.
    if code == 0 and connection.getsockname() == connection.getpeername():
        code = errno.ECONNREFUSED
    if code != 0:
        raise OSError(code, os.strerror(code))


def _family(ip: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in ip else socket.AF_INET


def _opened(make: Callable[[], socket.socket]) -> socket.socket:
    with _opening:
        made = make()
        keep_from_forks(made.fileno())
    return made
