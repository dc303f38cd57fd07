"""Takes one engine through an update, in the order that it needs."""

import contextlib
import json
import socket
from dataclasses import asdict, replace
from typing import Any

from reshard._errors import InputError, PeerError, SystemError
from reshard._trainer_ranks import Failure
from reshard.vllm._controls import Controls
from reshard.vllm._rank import Settings

INCOMPLETE = "incomplete"


class Replica:
    def __init__(self, controls: Controls) -> None:
        self._controls = controls
        self._paused = False  # By us, and not handed back since.
        self._fit_to_serve = True

    def is_local(self) -> bool:
        """Whether all its workers are known to be on this host."""
        size = self._controls.world_size()
        try:
            replies = self._disconnect()
        except (InputError, PeerError):
            raise
        except Exception as error:
            hint = 'was it started with worker_extension_cls="reshard.vllm.WorkerExtension"?'
            raise SystemError(f"{self._controls} cannot connect: {error}; {hint}") from error
        return [reply["host"] for reply in replies] == [socket.gethostname()] * size

    def connect(self, settings: Settings) -> None:
        self._step("connect", json.dumps(asdict(replace(settings, world_size=self._controls.world_size()))))

    def pause(self, mode: str) -> None:
        # Waking resumes an engine that is merely paused. So it comes first, and never if the engine must not serve.
        if self._controls.version() == INCOMPLETE:
            self._fit_to_serve = False
        elif not self._paused and self._controls.is_sleeping():
            self._fit_to_serve = False  # It may have dropped its weights.
            self._controls.wake_weights()
        self._paused = True
        self._controls.pause(mode)

    def update(self, version: int, resume: bool) -> None:
        was_fit, self._fit_to_serve = self._fit_to_serve, False
        replies = self._controls.call_workers("reshard_step", "receive")
        if failure := next(filter(None, (reply["failure"] for reply in replies)), None):
            self._fit_to_serve = was_fit and all(reply["intact"] for reply in replies)
            raise Failure(*failure).error()
        if not self._controls.flush():
            raise SystemError(f"{self._controls} could not flush its prefix cache, which is of the old weights")
        self._controls.set_version(str(version))
        self._fit_to_serve = True
        if resume:
            self._controls.resume()
        self._paused = False

    def wake_up(self) -> None:
        if not self._fit_to_serve or self._controls.version() == INCOMPLETE:
            raise InputError("an engine whose last update failed must not serve")
        self._controls.resume()

    def recover(self) -> str:
        """After a failure, resumes the engine if its old weights are whole. Returns what the user must know."""
        if not self._paused:
            return ""
        with contextlib.suppress(Exception):
            if self._fit_to_serve:
                self._controls.resume()
                self._paused = False
                return ""
            self._controls.set_version(INCOMPLETE)
        return f"; {self._controls} is left paused until an update succeeds"

    def close(self) -> None:
        with contextlib.suppress(Exception):  # An engine that is gone holds nothing.
            self._disconnect()

    def _disconnect(self) -> list[Any]:
        replies = self._step("close")
        if not all(reply["intact"] for reply in replies):  # A trainer that was stopped part-way has not said so.
            self._controls.set_version(INCOMPLETE)
        return replies

    def _step(self, *args: str) -> list[Any]:
        replies = self._controls.call_workers("reshard_step", *args)
        for reply in replies:
            if reply["failure"]:
                raise Failure(*reply["failure"]).error()
        return replies
