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
