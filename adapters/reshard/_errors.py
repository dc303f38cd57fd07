from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from reshard._report import Report


class Error(Exception):
    """The base of reshard's exceptions. The subclass says whose fault it was."""

    report: Report | None = None
    """From `send`: of the replicas that were updated although another was not."""


class InputError(Error):
    """A model, layout or argument is wrong, or ranks disagree about one. Trying again will not help."""


class SystemError(Error):
    """The operating system, a library, a source or a sink failed. The update can be tried again."""


class PeerError(Error):
    """Another process never came, is gone, or missed a deadline. The next update connects anew."""


_KINDS = {kind.__name__: kind for kind in (InputError, PeerError, SystemError)}


class Failure(NamedTuple):
    """An exception as plain data, to be raised again in another process. `Failure(*pair)` takes it back from JSON."""

    kind: str
    message: str

    @staticmethod
    def of(error: BaseException) -> "Failure":
        for name, kind in _KINDS.items():
            if isinstance(error, kind):
                return Failure(name, str(error))
        return Failure("SystemError", f"{type(error).__name__}: {error}")

    def error(self, remark: str = "") -> Error:
        return _KINDS.get(self.kind, SystemError)(self.message + remark)


def some_of(names: Sequence[str]) -> str:
    """Lists the first few of `names`, for a message."""
    return ", ".join(names[:3]) + f" and {len(names) - 3} more" * (len(names) > 3)


def needs_whole_model(engine: str, left: Collection[str]) -> InputError:
    """For an engine without weights, and an update that would leave some parts as they are."""
    return InputError(
        f"{engine} has lost its weights to sleep, a dummy start or a failed update, and the trainer does not send "
        f"{some_of(sorted(left))}; load the engine anew, start it without that part, or send the whole model"
    )


def join_errors(failures: Mapping[int, BaseException], is_alone: bool) -> BaseException:
    """Returns one exception, of the first's kind, that names every replica that failed, unless the one `is_alone`."""
    ordered = sorted(failures.items())
    if foreign := [error for _, error in ordered if not isinstance(error, Error)]:
        return foreign[0]
    first = ordered[0][1]
    if is_alone:
        return first
    replicas: dict[str, list[str]] = {}
    for replica, error in ordered:
        replicas.setdefault(str(error), []).append(str(replica))
    error = type(first)("; ".join(f"replica{'s' * (len(r) > 1)} {', '.join(r)}: {t}" for t, r in replicas.items()))
    error.__cause__ = first
    return error
