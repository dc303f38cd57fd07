import socket
from dataclasses import dataclass

from reshard._errors import InputError, SystemError


@dataclass(frozen=True)
class Address:
    host: str
    port: int

    @staticmethod
    def parse(text: str) -> "Address":
        host, _, port = text.rpartition(":") if isinstance(text, str) else ("", "", "")
        host = host.removeprefix("[").removesuffix("]")
        if not host or "/" in host or not (port.isascii() and port.isdigit() and int(port) < 1 << 16):
            raise InputError(f'the address must be "host:port", not {text!r}')
        return Address(host, int(port))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def resolve(self) -> list[str]:
        """Its IP addresses, those of version 4 first, so that all ranks take "localhost" for the same one."""
        try:
            found = socket.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:
            kind = InputError if isinstance(error, socket.gaierror | UnicodeError) else SystemError
            raise kind(f"cannot look up the host of {self}: {error}") from error
        return sorted((str(entry[4][0]) for entry in found), key=lambda ip: ":" in ip)

    def is_same_as(self, other: "Address") -> bool:
        if self.port != other.port:
            return False
        return self.host == other.host or not set(self.resolve()).isdisjoint(other.resolve())
