"""What a script is told when it asks for a name of Paddle's that is not here."""

import difflib
from collections.abc import Callable, Sequence
from typing import NoReturn


def explaining(module: str, names: Sequence[str], instead: str) -> Callable[[str], NoReturn]:
    """A module's `__getattr__`."""

    def refuse(name: str) -> NoReturn:
        close = difflib.get_close_matches(name, names, n=1, cutoff=0.85)
        hint = f"Did you mean {close[0]!r}?" if close else instead
        raise AttributeError(
            f"{module} has no {name!r}. {hint} docs/from-paddle.md lists what is left out, and "
            "what to use in its place."
        )

    return refuse
