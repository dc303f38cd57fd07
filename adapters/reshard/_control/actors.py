"""Calls on an engine in a Ray actor. The actor needs no method of ours."""

import sys
import time
import uuid
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

from reshard._errors import Failure, InputError, PeerError

_LONGEST_POLL_SECONDS = 0.02

_started: dict[str, Future[Any]] = {}  # In the actor's process: the calls whose answers have not been fetched.


class _Answer(NamedTuple):
    result: Any = None
    failure: Failure | None = None


def is_actor(value: Any) -> bool:
    return "ray" in sys.modules and isinstance(value, sys.modules["ray"].actor.ActorHandle)


def call_actor(handle: Any, name: str, start: Callable[[Any], Future[Any]], seconds: float) -> Any:
    """Runs `start` on the actor's object, and returns the result of its future. Raises TimeoutError after `seconds`.

    Ray does not await what a function that it is sent returns, so the result is polled for.
    """
    ray, deadline, key, pause = sys.modules["ray"], time.monotonic() + seconds, uuid.uuid4().hex, 0.001

    def ask(*call: Any) -> Any:
        if (left := deadline - time.monotonic()) <= 0:
            raise TimeoutError
        task = handle.__ray_call__.remote(*call)
        try:
            return ray.get(task, timeout=left)
        except ray.exceptions.GetTimeoutError:
            ray.cancel(task)  # A busy actor must not pause when its turn comes.
            raise TimeoutError from None
        except ray.exceptions.RayActorError as error:
            raise PeerError(f"{name} is gone: {error}") from error

    answer = ask(_start, key, start)
    while answer is None:
        time.sleep(pause)
        answer, pause = ask(_fetch, key), min(2 * pause, _LONGEST_POLL_SECONDS)
    if answer.failure:
        raise answer.failure._replace(message=f"{name}: {answer.failure.message}").error()
    return answer.result


def engine_in(actor: Any, is_engine: Callable[[Any], bool], kind: str) -> Any:
    """The actor's object, or one of its attributes."""
    held = {id(one): one for one in ([actor] if is_engine(actor) else vars(actor).values()) if is_engine(one)}
    if len(held) != 1:
        raise InputError(f"it must be {kind}, or have one as an attribute, but has {len(held)}")
    return held.popitem()[1]


def _start(actor: Any, key: str, start: Callable[[Any], Future[Any]]) -> _Answer | None:
    try:
        _started[key] = start(actor)
    except InputError as error:
        return _Answer(failure=Failure.of(error))
    return _fetch(actor, key)


def _fetch(actor: Any, key: str) -> _Answer | None:
    if key not in _started:
        return _Answer(failure=Failure.of(PeerError("it has been restarted")))
    if not _started[key].done():
        return None
    try:
        return _Answer(_started.pop(key).result())
    except TimeoutError:
        return _Answer(failure=Failure.of(PeerError("its engine did not answer in time")))
    except Exception as error:
        return _Answer(failure=Failure.of(error))
