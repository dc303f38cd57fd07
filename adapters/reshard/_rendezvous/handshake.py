"""The first three messages. Each end checks the other's protocol, and then that it has the same token.

server: protocol, challenge, and the id of its sender
client: protocol, challenge, the address that it has dialled, proof
server: proof; or why there is none
"""

import hmac
import secrets

from reshard._errors import InputError
from reshard._rendezvous.address import Address
from reshard._rendezvous.token import REMEDY, Token
from reshard._rendezvous.wire import MalformedError, Message, checked

# Raised with any change to what the Python package says to a peer.
PROTOCOL = 7
# Of a message from someone who has proved nothing yet.
MOST_BYTES = 1024


def proof(token: Token, role: str, *facts: str) -> str:
    return hmac.new(token.key, repr([PROTOCOL, role, *map(str.encode, facts)]).encode(), "sha256").hexdigest()


def has_proof(message: Message, wanted: str) -> bool:
    return hmac.compare_digest(wanted.encode(), checked(message.get("proof"), str).encode())


class ServerHandshake:
    def __init__(self, token: Token, sender_id: str, reached: Address) -> None:
        """`reached` is the server's end of the socket."""
        self._token = token
        self._sender_id = sender_id
        self._reached = reached
        self._challenge = secrets.token_hex(32)

    def greeting(self) -> Message:
        return {"reshard": PROTOCOL, "challenge": self._challenge, "sender": self._sender_id}

    def answer(self, reply: Message) -> Message:
        """Its proof is empty if the client is refused."""
        if reply.get("reshard") != PROTOCOL:
            raise MalformedError("the client speaks another protocol")
        facts = self._challenge, self._sender_id, *checked([reply.get("challenge"), reply.get("dialled")], list[str])
        if not has_proof(reply, proof(self._token, "client", *facts)):
            return {"proof": ""}
        # A user's jobs share the file, so whoever took the old port of one could pass its engine's answer to another.
        if self._token.file and reply["dialled"] != str(self._reached):
            return {"proof": "", "relayed": True}
        return {"proof": proof(self._token, "server", *facts)}


class ClientHandshake:
    def __init__(self, token: Token, address: Address, dialled: Address, greeting: Message) -> None:
        """`address` is as the user gave it, and `dialled` is the server's end of the socket."""
        if (protocol := checked(greeting.get("reshard"), int)) != PROTOCOL:
            raise InputError(
                f"the sender at {address} speaks protocol {protocol}, and this process {PROTOCOL}; "
                "install the same release of reshard on both sides"
            )
        self.sender_id = checked(greeting.get("sender"), str)
        self._token = token
        self._address = address
        self._facts = checked(greeting.get("challenge"), str), self.sender_id, secrets.token_hex(32), str(dialled)

    def reply(self) -> Message:
        *_, challenge, dialled = self._facts
        own = proof(self._token, "client", *self._facts)
        return {"reshard": PROTOCOL, "challenge": challenge, "dialled": dialled, "proof": own}

    def check(self, answer: Message) -> None:
        if answer.get("relayed"):
            raise InputError(f"{self._address} leads to a sender through a proxy or NAT; for that, {REMEDY}")
        if not has_proof(answer, proof(self._token, "server", *self._facts)):
            ours = f"the one in {self._token.file}" if self._token.file else "this process"
            raise InputError(f"the sender at {self._address} has another token than {ours}; {REMEDY}")
