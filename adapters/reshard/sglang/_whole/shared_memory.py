"""Whether a server can open this process's shared memory. A wrong yes kills it, so an address alone will not do:
a port on this host may be a tunnel, or belong to a container with its own /dev/shm."""

import contextlib
import os
import socket
import tempfile
from collections.abc import Iterator
from pathlib import Path

_LISTENING = "0A"


def _is_local(host: str) -> bool:
    with contextlib.suppress(OSError):
        for family, kind, _, _, address in socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM):
            with socket.socket(family, kind) as probe, contextlib.suppress(OSError):
                probe.bind(address)
                return True
    return False


def _listeners(port: int) -> set[str]:
    sockets = set()
    for table in Path("/proc/net").glob("tcp*"):
        for line in table.read_text().splitlines()[1:]:
            fields = line.split()
            if fields[3] == _LISTENING and int(fields[1].rpartition(":")[2], 16) == port:
                sockets.add(f"socket:[{fields[9]}]")
    return sockets


def _open_files(process: Path) -> Iterator[str]:
    for link in process.glob("fd/*"):
        with contextlib.suppress(OSError):
            yield os.readlink(link)


def _is_titled(process: Path, start: bytes) -> bool:
    return (process / "cmdline").read_bytes().startswith(start)


def _parent(process: Path) -> Path:
    return process.with_name((process / "stat").read_text().rpartition(")")[2].split()[1])


def surroundings() -> list[object]:
    """Returns a value that is equal in processes that have the same host, user, network, /dev/shm and /tmp."""
    places = map(os.stat, ("/proc/self/ns/net", "/dev/shm", tempfile.gettempdir()))
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    return [boot, os.getuid(), *((place.st_dev, place.st_ino) for place in places)]


def shares_memory(host: str, port: int) -> bool:
    """Whether the process that listens there started a scheduler which has our user, /dev/shm and /tmp."""
    if not _is_local(host):
        return False
    listeners = _listeners(port)
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if not _is_titled(process, b"sglang::scheduler"):
                continue
            folders = ("/dev/shm", tempfile.gettempdir())  # The second has the socket of torch's memory manager.
            if process.stat().st_uid == os.getuid() and all(os.path.samefile(f"{process}/root{f}", f) for f in folders):
                server = _parent(process)
                if _is_titled(server, b"sglang::data_parallel_controller"):
                    server = _parent(server)
                if not listeners.isdisjoint(_open_files(server)):
                    return True
    return False
