"""A job's processes share a secret, and sign their messages with it.

The secret never passes through a store, a command line or a log.
"""

import contextlib
import errno
import hmac
import os
import secrets
import tempfile
from pathlib import Path

from oarlock.base import environment, host
from oarlock.base.errors import ArgumentError
from oarlock.base.jobdir import JobDir

VARIABLE, FILE_VARIABLE = "OARLOCK_SECRET", "OARLOCK_SECRET_FILE"
ADVICE = f"Give every host the same secret, in {VARIABLE} or in a file that {FILE_VARIABLE} names."
SIGNATURE_BYTES = 32
_MOST_CHARACTERS = 2**16


def secret_for(is_one_host: bool) -> bytes:
    """Return the user's secret, else that of a one-host launcher, else this user's key file."""
    if given := os.environ.get(VARIABLE, "").strip():
        return os.fsencode(given)
    if file := os.environ.get(FILE_VARIABLE):
        return _read(Path(file).expanduser())
    if is_one_host and (job := JobDir.current()) and not environment.launchers_store():
        return _read(job.secret)
    try:
        return _read(_key_file(host.cache_folder()))
    except (OSError, RuntimeError) as error:  # the latter, for a user without a home
        if is_one_host:
            with contextlib.suppress(OSError):
                return _read(_key_file(Path(tempfile.gettempdir())))
        raise ArgumentError(f"Cannot make a key file for the job ({error}). {ADVICE}") from None


def signature(key: bytes, purpose: str, content: bytes | memoryview) -> bytes:
    """Return an HMAC of the content. One that is made for one purpose is valid for no other."""
    mac = hmac.new(key, f"{purpose}\0".encode(), "sha256")
    mac.update(content)
    return mac.digest()


def signed(key: bytes, purpose: str, content: bytes) -> bytes:
    return content + signature(key, purpose, content)


def verified(key: bytes, purpose: str, message: bytes | memoryview) -> memoryview | None:
    """Return the content that was `signed`, or None if not with this key and purpose."""
    content, theirs = (view := memoryview(message))[:-SIGNATURE_BYTES], view[-SIGNATURE_BYTES:]
    return content if hmac.compare_digest(theirs, signature(key, purpose, content)) else None


def _read(file: Path) -> bytes:
    try:
        with file.open(encoding="utf-8-sig") as stream:
            text = stream.read(_MOST_CHARACTERS + 1)
    except (OSError, ValueError) as error:
        why = getattr(error, "strerror", "it is not text in UTF-8")
        raise ArgumentError(f"Cannot read the secret in {file}: {why}.") from None
    if len(text) > _MOST_CHARACTERS:
        raise ArgumentError(f"The secret in {file} has more than {_MOST_CHARACTERS} characters.")
    if not text.strip():
        raise ArgumentError(f"The secret in {file} is empty.")
    return text.strip().encode()


def _key_file(folder: Path) -> Path:
    """Return the key file, making it on first use. Processes that race all get the first one's."""
    if not (file := folder / f"oarlock.{os.getuid()}.key").exists():
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=folder) as draft:
            if not _is_private(Path(draft.name)):
                raise OSError(errno.ENOTSUP, "No file can be private here", str(folder))
            print(secrets.token_hex(), file=draft, flush=True)
            os.fsync(draft.fileno())
            with contextlib.suppress(FileExistsError):
                file.hardlink_to(draft.name)
    if not _is_private(file):
        raise ArgumentError(f"Others may know the key in {file}. Remove it, and a new one is made.")
    return file


def _is_private(file: Path) -> bool:
    # In a folder that others can write, a link might lead to a file whose content they know.
    is_own = file.lstat().st_uid == (status := file.stat()).st_uid == os.getuid()
    return is_own and not status.st_mode & 0o077
