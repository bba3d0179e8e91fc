"""The ranks of one host share memory through an anonymous file.

It is a memfd, not a file in /dev/shm. So it has no name for another user to open, the size of
/dev/shm does not limit it, and the kernel frees it when its last holder ends, however that happens.
"""

import fcntl
import mmap
import os
import struct
from typing import Self

from oarlock.base.errors import UnavailableError

_FLOCK = struct.Struct("hhqqi4x")


class SharedFile:
    """This class wraps a memfd that other processes can open, map and lock."""

    def __init__(self, descriptor: int) -> None:
        self._file = os.fdopen(descriptor, "r+b", buffering=0)

    @classmethod
    def create(cls, size: int) -> Self:
        shared = cls(os.memfd_create("oarlock"))
        os.fchmod(shared._file.fileno(), 0o600)
        try:
            # Taking the pages now turns a shortage into this error, not a bus error later.
            os.posix_fallocate(shared._file.fileno(), 0, size)
        except OSError as error:
            shared.close()
            raise UnavailableError(f"Cannot get {size:,} bytes of shared memory: {error}") from None
        return shared

    @classmethod
    def open(cls, address: list[int]) -> Self:
        """Open another process's file, which that process must still hold."""
        pid, descriptor = address
        try:
            return cls(os.open(f"/proc/{pid}/fd/{descriptor}", os.O_RDWR))
        except OSError as error:
            raise UnavailableError(
                f"Cannot open the shared memory of process {pid}: {error}. If that rank is "
                "still running, set PADDLE_DISTRI_BACKEND=gloo."
            ) from None

    @property
    def address(self) -> list[int]:
        return [os.getpid(), self._file.fileno()]

    def map(self) -> mmap.mmap:
        return mmap.mmap(self._file.fileno(), 0)

    def hold(self, place: int) -> None:
        """Lock one byte until this process closes the file or ends.

        A forked child, such as a data loader's worker, does not inherit the lock. That makes it a
        sign of life where an open pipe or socket is not.
        """
        fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, place)

    def is_held(self, place: int) -> bool:
        """Return whether another process has locked that byte."""
        question = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, place, 1, 0)
        answer = _FLOCK.unpack(fcntl.fcntl(self._file, fcntl.F_GETLK, question))
        return bool(answer[0] != fcntl.F_UNLCK)

    def write(self, offset: int, data: bytes) -> None:
        os.pwrite(self._file.fileno(), data, offset)

    def read(self, offset: int, size: int) -> bytes:
        return os.pread(self._file.fileno(), size, offset)

    def close(self) -> None:
        self._file.close()
