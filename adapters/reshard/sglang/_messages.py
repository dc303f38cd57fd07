"""What the trainer asks of our loader in SGLang's ranks, and how they answer.

SGLang drops what a loader returns and dies of what it raises, so answers go to the drop box at the Sender's address.
"""

import json
from dataclasses import asdict, dataclass, field

from reshard._errors import PeerError
from reshard._meeting import drop_box
from reshard._trainer_ranks import Failure


@dataclass(frozen=True)
class Request:
    address: str
    connection: str  # Tells apart Senders that have had the same address.
    replica: int
    check: bool
    timeout: float
    threads: int | None
    bracketed: bool  # Whether SGLang will post-process the weights afterwards, in end_weight_update.
    update: str = field(compare=False)  # Unique. Requests that are otherwise equal share a connection.

    def encode(self, wait: bool) -> str:
        """Without `wait` the ranks only start to receive, and the same request must follow with it."""
        return json.dumps([wait, asdict(self)])

    @staticmethod
    def decode(text: str) -> tuple["Request", bool]:
        wait, fields = json.loads(text)
        return Request(**fields), bool(wait)


@dataclass(frozen=True)
class Outcome:
    """Of one update on one rank."""

    untouched: bool
    failure: Failure | None

    def post(self, request: Request, rank: int) -> None:
        text = json.dumps([self.untouched, self.failure])
        drop_box.post(request.address, None, f"{request.update}/{rank}", text, request.timeout)

    @staticmethod
    def collect(request: Request, ranks: int) -> list["Outcome"]:
        keys = [f"{request.update}/{rank}" for rank in range(ranks)]
        try:
            answers = [json.loads(text) for text in drop_box.collect(request.address, None, keys, request.timeout)]
        except PeerError as error:
            raise PeerError(f"not all of SGLang's ranks answered, and its log should say why: {error}") from error
        return [Outcome(untouched, failure and Failure(*failure)) for untouched, failure in answers]

    def raise_error(self) -> None:
        if self.failure:
            raise self.failure.error()
