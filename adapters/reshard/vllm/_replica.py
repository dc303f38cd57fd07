"""One vLLM engine, as trainer rank 0 sees it."""

import contextlib
import json
import socket
from dataclasses import asdict, replace
from typing import Any

from reshard import _driving
from reshard._errors import InputError, PeerError, SystemError
from reshard._options import Options
from reshard._report import Audit
from reshard._tracing import Settings
from reshard._trainer_ranks import Failure
from reshard.vllm._controls import Controls


class Replica(_driving.Replica):
    def __init__(self, controls: Controls, requests: str, options: Options) -> None:
        super().__init__(options)
        self._controls, self._requests = controls, requests
        self._size = 0
        self._hears_all = True  # A data-parallel server passes on only its first engine's replies.
        self._is_asleep = False
        self._connection = ""  # That which we last gave its workers.

    def __str__(self) -> str:
        return str(self._controls)

    def receive(self, settings: Settings) -> None:
        self._write("receive", self._encode(settings))

    def listen(self, settings: Settings) -> None:
        if not self._hears_all:
            raise InputError(f"{self} is data-parallel, and would not tell if a swap failed: leave out `staged`")
        self._step("listen", self._encode(settings))

    def swap(self, settings: Settings, version: int) -> None:
        self._write("swap", str(version))

    def audit(self, settings: Settings) -> list[Audit]:
        if self._is_asleep:
            raise InputError(f"{self} is asleep, so its weights cannot be read")
        if not self._hears_all:
            raise InputError(f"{self} is data-parallel, and would not tell what an audit found in all its engines")
        return [Audit(**reply["audit"]) for reply in self._step("audit", prefix=f"{self}: ")]

    def disconnect(self) -> None:
        connection, self._connection = self._connection, ""
        with contextlib.suppress(Exception):  # An engine that is gone holds nothing.
            if connection:
                self._step("close", connection)

    def _served_version(self) -> str:
        return self._controls.version()

    def _serve_version(self, version: str) -> None:
        self._controls.set_version(version)

    def _look(self, changed: bool) -> None:
        if changed:
            self._size = self._controls.world_size()
        self.was_serving = not self._controls.is_sleeping()
        try:
            replies = self._step("look")
        except (InputError, PeerError):
            raise
        except Exception as error:
            hint = 'was it started with worker_extension_cls="reshard.vllm.WorkerExtension"?'
            raise SystemError(f"{self} cannot connect: {error}; {hint}") from error
        self.is_local = [reply["host"] for reply in replies] == [socket.gethostname()] * self._size
        self._hears_all = len(replies) == self._size
        self._is_asleep = not self.was_serving and any(reply["is_asleep"] for reply in replies)
        has_weights = all(reply["has_weights"] for reply in replies)
        # A trainer that was stopped part-way has not said so.
        self.intact &= not any(reply["is_torn"] for reply in replies) and (self.was_serving or has_weights)
        self.has_weights = self.intact and has_weights
        self.has_changed |= any(self._connection not in ("", reply["connection"]) for reply in replies)

    def _pause(self) -> None:
        # Waking resumes an engine that has nothing else asleep, so it comes first, and only if it must.
        if self._is_asleep:
            self._controls.wake_weights()
            self._is_asleep = False
        self._controls.pause(self._requests)

    def _settle(self, resume: bool) -> None:
        if not self._controls.flush():
            raise SystemError(f"{self} could not flush its prefix cache, which is of the old weights")

    def _resume(self) -> None:
        self._controls.resume()

    def _encode(self, settings: Settings) -> str:
        self._connection = settings.connection
        return json.dumps(asdict(replace(settings, world_size=self._size)))

    def _write(self, step: str, argument: str) -> None:
        if self.must_forget:
            self._step("forget")
        was_intact, self.intact = self.intact, False
        replies = self._call_workers(step, argument)
        if failure := failure_in(replies):
            self.intact = was_intact and not any(reply["is_torn"] or not reply["failure"] for reply in replies)
            raise failure.error()

    def _step(self, step: str, argument: str = "", prefix: str = "") -> list[Any]:
        replies = self._call_workers(step, argument)
        if failure := failure_in(replies):
            raise failure._replace(message=prefix + failure.message).error()
        return replies

    def _call_workers(self, step: str, argument: str) -> list[Any]:
        replies = self._controls.call_workers(step, argument)
        self.warnings += [warning for reply in replies for warning in reply.get("warnings", ())]
        return replies


def failure_in(replies: list[Any]) -> Failure | None:
    return next((Failure(*reply["failure"]) for reply in replies if reply["failure"]), None)
