"""Calls on an engine in a Ray actor. The actor needs no method of ours."""

import sys
import time
import uuid
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any

from reshard._errors import Error, Failure, InputError, PeerError

_LONGEST_WAIT_SECONDS = 1.0

_started: dict[str, Future[Any]] = {}  # In the actor's process: the calls whose answers have not been fetched.


def is_actor(value: Any) -> bool:
    return "ray" in sys.modules and isinstance(value, sys.modules["ray"].actor.ActorHandle)


def results_of(tasks: list[Any], name: str, seconds: float) -> list[Any]:
    """Waits for calls to Ray actors. Raises the first failure as one of our errors, or TimeoutError after `seconds`."""
    ray = sys.modules["ray"]
    try:
        return list(ray.get(tasks, timeout=seconds))
    except ray.exceptions.GetTimeoutError:
        for task in tasks:
            ray.cancel(task)  # A busy actor must not pause when its turn comes.
        raise TimeoutError from None
    except ray.exceptions.RayError as error:
        raise error_from_ray(error, name) from error


def error_from_ray(error: BaseException, name: str) -> Error:
    exceptions = sys.modules["ray"].exceptions
    while isinstance(error, exceptions.RayTaskError):  # Its text is the traceback of each actor on the way.
        error = error.cause
    if isinstance(error, exceptions.RayActorError):
        return PeerError(f"{name} is gone: {error}")
    failure = Failure.of(error)
    return failure._replace(message=f"{name}: {failure.message}").error()


def call_actor(handle: Any, name: str, start: Callable[[Any], Future[Any]], seconds: float) -> Any:
    """Runs `start` on the actor's object, and returns the result of its future. Raises TimeoutError after `seconds`.

    Ray does not await what a function that it is sent returns, so the function waits. An async actor's event loop
    goes on meanwhile, but its other calls do not start or return. So a long wait is cut short, and taken up again.
    """
    deadline, key = time.monotonic() + seconds, uuid.uuid4().hex

    def ask(*call: Any) -> Any:
        if (left := deadline - time.monotonic()) <= 0:
            raise TimeoutError
        return results_of([handle.__ray_call__.remote(*call)], name, left)[0]

    answer = ask(_start, key, start)
    while answer is None:
        answer = ask(_fetch, key)
    return answer[0]


def engine_in(actor: Any, is_engine: Callable[[Any], bool], kind: str) -> Any:
    """The actor's object, or one of its attributes."""
    held = {id(one): one for one in ([actor] if is_engine(actor) else vars(actor).values()) if is_engine(one)}
    if len(held) != 1:
        raise InputError(f"it must be {kind}, or have one as an attribute, but has {len(held)}")
    return held.popitem()[1]


def _start(actor: Any, key: str, start: Callable[[Any], Future[Any]]) -> tuple[Any] | None:
    _started[key] = start(actor)
    return _fetch(actor, key)


def _fetch(actor: Any, key: str) -> tuple[Any] | None:
    if key not in _started:
        raise PeerError("it has been restarted")
    if not wait([_started[key]], _LONGEST_WAIT_SECONDS).done:
        return None
    try:
        return (_started.pop(key).result(),)
    except TimeoutError:
        raise PeerError("its engine did not answer in time") from None
    except Exception as error:  # The caller may lack the engine's own classes.
        raise Failure.of(error).error() from None
