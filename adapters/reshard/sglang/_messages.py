"""What the trainer asks of our loader in SGLang's ranks, and how they answer.

SGLang drops what a loader returns and dies of what it raises, so answers go to the drop box at the Sender's address.
"""

import json
from dataclasses import asdict, dataclass
from typing import Any, Literal

from reshard._engines import WorkerConfig
from reshard._errors import Failure, PeerError
from reshard._rendezvous import replies

Step = Literal["receive", "listen", "swap", "audit"]


@dataclass(frozen=True)
class Request:
    step: Step
    settings: WorkerConfig
    version: int  # To swap in.
    bracketed: bool  # Whether SGLang will post-process the weights afterwards, in end_weight_update.
    key: str  # Unique.
    forget: bool = False  # The weights are lost, though a rank may not see that.

    def encode(self, wait: bool) -> str:
        """Without `wait` the ranks only start on it, and the same request must follow with it."""
        return json.dumps([wait, asdict(self)])

    @staticmethod
    def decode(text: str) -> tuple["Request", bool]:
        wait, fields = json.loads(text)
        return Request(**fields | {"settings": WorkerConfig(**fields["settings"])}), bool(wait)


@dataclass(frozen=True)
class Outcome:
    """Of one request on one rank."""

    untouched: bool
    failure: Failure | None
    audit: dict[str, Any] | None

    def post(self, request: Request, rank: int) -> None:
        settings, text = request.settings, json.dumps([self.untouched, self.failure, self.audit])
        replies.put(settings.address, settings.token, f"{request.key}/{rank}", text, settings.timeout)

    @staticmethod
    def collect(request: Request, ranks: int) -> list["Outcome"]:
        settings, keys = request.settings, [f"{request.key}/{rank}" for rank in range(ranks)]
        try:
            answers = map(json.loads, replies.get(settings.address, settings.token, keys, settings.timeout))
        except PeerError as error:
            raise PeerError(f"not all of SGLang's ranks answered, and its log should say why: {error}") from error
        return [Outcome(untouched, failure and Failure(*failure), audit) for untouched, failure, audit in answers]
