"""This module checks which release of Paddle a script asks for."""

import re

from oarlock.base.errors import ArgumentError, UnavailableError

#: The `fluid` programs of these releases of Paddle run here.
_OLDEST, _NEWEST = [1], [2, 6, 2]


def require_version(min_version: str, max_version: str | None = None) -> None:
    """Raise unless the range has a release of Paddle whose programs run here: 1.0 to 2.6."""
    if _numbers(min_version) > _NEWEST or (max_version and _numbers(max_version) < _OLDEST):
        raise UnavailableError(
            f"The program needs Paddle {min_version} to {max_version or 'the latest'}, but "
            "oarlock.fluid stands for 1.0 to 2.6.2."
        )


def _numbers(version: str) -> list[int]:
    if not isinstance(version, str) or not re.fullmatch(r"\d+(\.\d+){0,3}", version):
        raise ArgumentError(f"A version is such as '1.6.0', not {version!r}.")
    return [*map(int, version.split("."))]
