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
