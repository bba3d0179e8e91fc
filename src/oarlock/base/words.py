"""Numbers, names and others' text, as messages show them."""

import re
from collections.abc import Iterable, Sequence


def name_ranks(ranks: Iterable[int]) -> str:
    """`rank 2`, or `ranks 0, 1, 4-7`."""
    text = in_ranges(ranks)
    return f"rank {text}" if text.isdigit() else f"ranks {text}"


def in_ranges(numbers: Iterable[int]) -> str:
    runs: list[list[int]] = []
    for number in sorted(numbers):
        if runs and runs[-1][-1] == number - 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    return ", ".join(
        f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs
    )


def counted(number: int, noun: str) -> str:
    """
    >>> counted(1, "row"), counted(3, "micro-batch")
    ('1 row', '3 micro-batches')
    """
    return f"{number} {noun}" + ("" if number == 1 else "es" if noun.endswith("h") else "s")


def listed(names: Sequence[str], most: int) -> str:
    shown = ", ".join(map(excerpt, names[:most]))
    return shown + (f" and {len(names) - most} more" if names[most:] else "")


def printable(text: str) -> str:
    """Text that others have chosen, with escapes for a terminal's control codes."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def printable_lines(text: str) -> str:
    """`printable`, but line ends and tabs stay."""
    return re.sub(r"[^\n\t]+", lambda part: printable(part[0]), text)


def excerpt(text: object, most: int = 200) -> str:
    """For quoting, in one line, what may be of any length."""
    shown = printable(str(text)[: most + 1])
    return shown[:most] + "..." * (len(shown) > most)
