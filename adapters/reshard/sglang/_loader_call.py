"""How a WorkerRequest reaches our loader in SGLang's ranks, and how their replies come back.

SGLang drops what a loader returns, so replies go to the reply store at the Sender's address.
"""

import json
import uuid
from dataclasses import dataclass, field

from reshard import PeerError
from reshard._engines import WorkerConfig, WorkerReply, WorkerRequest
from reshard._rendezvous import replies
from reshard.sglang._whole.payloads import text_payload


@dataclass(frozen=True)
class LoaderCall:
    request: WorkerRequest  # It always has a config.
    in_session: bool  # SGLang will post-process the weights afterwards, in end_weight_update.
    key: str = field(default_factory=lambda: uuid.uuid4().hex)

    def payload(self, wait: bool) -> bytes:
        """Without `wait` the ranks only start on the call, and it must be sent again with `wait`."""
        return text_payload(json.dumps([self.request.encode(), self.in_session, self.key, wait]))

    @staticmethod
    def decode(text: str) -> tuple["LoaderCall", bool]:
        request, in_session, key, wait = json.loads(text)
        return LoaderCall(WorkerRequest.decode(request), in_session, key), bool(wait)

    def answer(self, rank: int, reply: WorkerReply) -> None:
        config = self._config
        replies.put(config.address, config.token, f"{self.key}/{rank}", reply.encode(), config.timeout)

    def replies(self, ranks: int) -> list[WorkerReply]:
        config, keys = self._config, [f"{self.key}/{rank}" for rank in range(ranks)]
        try:
            return list(map(WorkerReply.decode, replies.get(config.address, config.token, keys, config.timeout)))
        except PeerError as error:
            raise PeerError(f"not all of SGLang's ranks answered, and its log should say why: {error}") from error

    @property
    def _config(self) -> WorkerConfig:
        assert self.request.config is not None
        return self.request.config
