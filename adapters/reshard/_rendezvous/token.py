"""Where the secret that admits a rank comes from. There always is one."""

import errno
import os
import secrets
import stat
import tempfile
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from reshard._errors import InputError, SystemError

TOKEN_VARIABLE = "RESHARD_TOKEN"
REMEDY = f"set {TOKEN_VARIABLE} to the same secret for the trainer and the engines"
LEAST_CHARACTERS_IN_FILE = 16
# These say that a folder will not do. Another error may pass, and going on elsewhere would give another token.
UNUSABLE = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOENT, errno.ENOTDIR, errno.ENOSPC, errno.EDQUOT)


@dataclass(frozen=True)
class Token:
    key: bytes = field(repr=False)
    file: Path | None = None  # Of the token that all of a user's jobs share.

    @staticmethod
    def find(given: str | None) -> "Token":
        """The one that was given, or else the environment's, or else the user's own."""
        text = given or token_in_environment()
        return Token(text.encode(errors="surrogatepass")) if text else _token_of_user()


def new_token() -> str:
    return secrets.token_hex(32)


def token_in_environment() -> str | None:
    if (token := os.environ.get(TOKEN_VARIABLE)) == "":
        raise InputError(f"{TOKEN_VARIABLE} is set, but empty; unset it, or {REMEDY}")
    return token


def _token_of_user() -> Token:
    reasons = []
    for find_folder in _folder_in_home, _temporary_folder:
        try:
            file = find_folder() / "token"
            return Token(_read_or_make(file), file)
        except OSError as error:
            if error.errno not in UNUSABLE:
                raise SystemError(f"cannot read or make this user's token: {error}; {REMEDY}") from error
            reasons.append(str(error))
    raise InputError(f"there is no folder for this user's token ({'; '.join(reasons)}); {REMEDY}")


def _folder_in_home() -> Path:
    settings = Path(os.environ.get("XDG_CONFIG_HOME", ""))
    if not settings.is_absolute():
        settings = Path(os.path.expanduser("~/.config"))
    # As under sudo, or in a container: what we made there would be in its owner's way.
    existing = settings if settings.exists() else settings.parent
    if not settings.is_absolute() or existing.stat().st_uid != os.geteuid():
        raise PermissionError(errno.EACCES, "Not a folder of this user's", str(existing))
    settings.mkdir(0o700, exist_ok=True)
    return settings / "reshard"


def _temporary_folder() -> Path:
    return Path(tempfile.gettempdir(), f"reshard-{os.geteuid()}")


def _read_or_make(file: Path) -> bytes:
    with suppress(FileExistsError):
        file.parent.mkdir(0o700)
    # Whoever owns a link can point it elsewhere at any time.
    _check_trust(file.parent, file.parent.lstat(), forbidden=0)
    _check_trust(file.parent, file.parent.stat(), forbidden=0o022)
    if not os.path.lexists(file):
        # Of processes that start together one links its file, and all read that, whole.
        with tempfile.NamedTemporaryFile("w", dir=file.parent) as draft, suppress(FileExistsError):
            print(new_token(), file=draft, flush=True)
            os.fsync(draft.fileno())
            os.link(draft.name, file)
    _check_trust(file, status := file.stat(), forbidden=0o077)
    key = file.read_bytes().strip() if stat.S_ISREG(status.st_mode) else b""
    if len(key) < LEAST_CHARACTERS_IN_FILE:
        raise InputError(f"{file} holds no token of {LEAST_CHARACTERS_IN_FILE} characters; remove it, or {REMEDY}")
    return key


def _check_trust(path: Path, status: os.stat_result, forbidden: int) -> None:
    if status.st_uid != os.geteuid():
        flaw = f"belongs to the user {status.st_uid}"
    elif status.st_mode & forbidden:
        flaw = f"is open to other users, with the mode {stat.S_IMODE(status.st_mode):o}"
    else:
        return
    raise InputError(f"{path} {flaw}, so it is not trusted for a token; remove it, or {REMEDY}")
