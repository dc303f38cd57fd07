"""An exception as text, to be raised again in another process."""

from reshard._errors import Error, InputError, PeerError, SystemError

_KINDS = {kind.__name__: kind for kind in (InputError, PeerError, SystemError)}


def as_text(error: BaseException) -> str:
    text = f"{type(error).__name__}: {error}"
    return text if type(error) in _KINDS.values() else f"SystemError: {text}"


def from_text(text: str) -> Error:
    kind, _, message = text.partition(": ")
    return _KINDS.get(kind, SystemError)(message)
