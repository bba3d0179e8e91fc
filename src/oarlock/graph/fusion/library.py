"""C source becomes a loaded library, by way of the host's compiler and a cache on disk.

A cached library is code, so it is used only if this user alone could have written it, and if it is
whole. Ranks that compile the same source at once each write a draft, and rename it into place.
"""

import contextlib
import ctypes
import functools
import hashlib
import os
import platform
import shlex
import shutil
import stat
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch

from oarlock.base import host

#: Without contraction, the results are the same whether or not the processor has an FMA.
_OPTIONS = "-O2 -fopenmp-simd -ffp-contract=off -fno-math-errno -fno-trapping-math -fPIC -shared"
_TUNING = {"x86_64": "-march=native -mprefer-vector-width=512"}
_MOST_SECONDS, _MOST_CACHED = 120, 500


class NoKernelsError(Exception):
    """This host cannot build or load kernels, for the reason that the message gives."""


def compiler() -> list[str]:
    """Return the command that `CC` names, or else one of the usual compilers."""
    if found := os.environ.get("CC") or next(filter(shutil.which, ("cc", "gcc", "clang")), None):
        return shlex.split(found)
    raise NoKernelsError("no C compiler was found")


def library_of(source: str) -> ctypes.CDLL:
    try:
        command = *compiler(), *_OPTIONS.split(), *_TUNING.get(platform.machine(), "").split()
        return _library(source, command)
    except (OSError, ValueError, subprocess.TimeoutExpired) as error:
        raise NoKernelsError(str(error)) from error


@functools.cache
def _library(source: str, command: tuple[str, ...]) -> ctypes.CDLL:
    processor = (
        platform.machine(),
        platform.libc_ver(),
        sorted(torch.cpu.get_capabilities().items()),
    )
    identity = source, command, _output_of([*command, "--version"]), processor
    key = hashlib.sha256(repr(identity).encode()).hexdigest()
    cached = host.cache_folder() / "kernels" / key
    # A private copy is loaded, since a change to a file that is mapped would crash the process.
    with tempfile.TemporaryDirectory(prefix="oarlock-") as folder:
        file = Path(folder, f"{key}.so")
        if code := _read(cached):
            file.write_bytes(code)
        else:
            _output_of([*command, "-x", "c", "-", "-o", str(file), "-lm"], source)
            with contextlib.suppress(OSError):  # a cache that cannot be written to only costs time
                _write(cached, file.read_bytes())
        return ctypes.CDLL(str(file))


def _output_of(command: Sequence[str], input: str = "") -> str:
    ended = subprocess.run(
        command, input=input, capture_output=True, errors="replace", timeout=_MOST_SECONDS
    )
    if ended.returncode:
        raise NoKernelsError(f"{command[0]} has failed: {ended.stderr.strip()[:500]}")
    return ended.stdout


def _checksum(path: Path, code: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + code).digest()


def _read(path: Path) -> bytes | None:
    with (
        contextlib.suppress(OSError),
        os.fdopen(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file,
    ):
        status = os.fstat(file.fileno())
        is_private = status.st_uid == os.getuid() and not status.st_mode & 0o022
        if is_private and stat.S_ISREG(status.st_mode):
            checksum, code = file.read(hashlib.sha256().digest_size), file.read()
            return code if checksum == _checksum(path, code) else None
    return None


def _write(path: Path, code: bytes) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(prefix=path.name, dir=path.parent, delete=False) as draft:
        draft.write(_checksum(path, code) + code)
    Path(draft.name).replace(path)
    # The user chooses the cache's place, where a folder of this name may hold other files.
    ours = path.parent.glob("[0-9a-f]" * len(path.name) + "*")
    for oldest in sorted(ours, key=os.path.getmtime)[:-_MOST_CACHED]:
        oldest.unlink()
