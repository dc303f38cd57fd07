"""The first three messages. Each end checks the other's protocol, and then that it has the same token, or none.

host:  protocol, challenge
guest: protocol, challenge, proof
host:  proof, and the name of this sender; or an empty proof
"""

import hmac
import os
import secrets

from reshard._errors import InputError
from reshard._meeting.address import Address
from reshard._meeting.wire import MalformedError, Message, checked, text_of

# Raised with any change to what the Python package says to a peer.
PROTOCOL = 4
# Of a message from someone who has proved nothing yet.
MOST_BYTES = 1024
TOKEN_VARIABLE = "RESHARD_TOKEN"


def key_for(token: str | None) -> bytes:
    if token is None and (token := os.environ.get(TOKEN_VARIABLE)) == "":
        raise InputError(f"{TOKEN_VARIABLE} is set, but empty")
    return (token or "").encode(errors="surrogatepass")


class Handshake:
    def __init__(self, key: bytes) -> None:
        self._key = key
        self._own = secrets.token_hex(32)
        self._theirs = ""

    def greeting(self) -> Message:
        return {"reshard": PROTOCOL, "challenge": self._own}

    def _proof(self, role: str, first: str, second: str) -> str:
        return hmac.new(self._key, f"reshard {PROTOCOL} {role} {first} {second}".encode(), "sha256").hexdigest()

    def _prove(self, role: str) -> str:
        return self._proof(role, self._own, self._theirs)

    def _is_proved(self, role: str, message: Message) -> bool:
        wanted = self._proof(role, self._theirs, self._own)
        return hmac.compare_digest(wanted.encode(), text_of(message.get("proof")).encode())


class HostHandshake(Handshake):
    def answer(self, reply: Message, sender: str) -> Message | None:
        """None if the guest has another token."""
        if reply.get("reshard") != PROTOCOL:
            raise MalformedError("the guest speaks another protocol")
        self._theirs = text_of(reply.get("challenge"))
        return {"proof": self._prove("host"), "sender": sender} if self._is_proved("guest", reply) else None


class GuestHandshake(Handshake):
    def __init__(self, key: bytes, address: Address) -> None:
        super().__init__(key)
        self._address = address

    def reply(self, greeting: Message) -> Message:
        if (protocol := checked(greeting.get("reshard"), int)) != PROTOCOL:
            raise InputError(
                f"the sender at {self._address} speaks protocol {protocol}, and this process {PROTOCOL}; "
                "install the same release of reshard on both sides"
            )
        self._theirs = text_of(greeting.get("challenge"))
        return self.greeting() | {"proof": self._prove("guest")}

    def sender_of(self, answer: Message) -> str:
        if not self._is_proved("host", answer):
            theirs = "another token than this process, or none" if self._key else "a token, and this process has none"
            raise InputError(f"the sender at {self._address} has {theirs}")
        return text_of(answer.get("sender"))
