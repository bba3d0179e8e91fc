"""The secret that a job's workers share. It never passes through the store or a log."""

import contextlib
import os
import secrets
import tempfile
from pathlib import Path

from oarlock.base import environment, host
from oarlock.base.errors import ArgumentError
from oarlock.base.jobdir import JobDir

VARIABLE, FILE_VARIABLE = "OARLOCK_SECRET", "OARLOCK_SECRET_FILE"


def secret_for(is_loopback_only: bool) -> bytes:
    if given := os.environ.get(VARIABLE, "").strip():
        return os.fsencode(given)
    if file := os.environ.get(FILE_VARIABLE):
        return _read(Path(file).expanduser())
    if not is_loopback_only:
        raise ArgumentError(
            "RPC runs whatever it is sent, so beyond loopback it needs a secret. Give every host "
            f"the same one, in {VARIABLE} or in a file that {FILE_VARIABLE} names."
        )
    job = JobDir.current()
    return _read(job.secret if job and not environment.launchers_store() else _users_key())


def _read(file: Path) -> bytes:
    try:
        secret = file.read_text("utf-8-sig").strip()
    except (OSError, ValueError) as error:
        why = getattr(error, "strerror", "it is not text in UTF-8")
        raise ArgumentError(f"Cannot read the secret in {file}: {why}.") from None
    if not secret:
        raise ArgumentError(f"The secret in {file} is empty.")
    return secret.encode()


def _users_key() -> Path:
    if not (file := host.cache_folder() / "rpc.key").exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=file.parent) as draft:
            print(secrets.token_hex(), file=draft, flush=True)
            with contextlib.suppress(FileExistsError):  # another worker was first
                file.hardlink_to(draft.name)
    if (status := file.stat()).st_uid != os.getuid() or status.st_mode & 0o077:
        raise ArgumentError(f"Others may know the key in {file}. Remove it, and a new one is made.")
    return file
