"""This module records whether the process is in Paddle's static mode or in eager mode."""

from dataclasses import dataclass


@dataclass
class _ExecutionMode:
    is_static: bool = False


MODE = _ExecutionMode()


def in_dynamic_mode() -> bool:
    """Return whether layers compute at once, as they do until `enable_static()` is called."""
    return not MODE.is_static
