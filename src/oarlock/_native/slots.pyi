"""This extension parses Paddle's MultiSlot text format."""

#: These limit the values in one example's sparse slot, and the bytes in a line.
MAX_COUNT: int
MAX_LINE: int

def parse(
    text: bytes, layout: list[tuple[str, int]], drops_zeros: bool, /
) -> tuple[int, list[tuple[bytes, bytes]]]:
    """Return the number of lines, and each column's values and uint16 lengths.

    A column has a kind ("i" for int64, "f" for float32, "w" for the bytes of one word) and a width,
    which is 0 if its count may vary. Only then has it lengths, and are its zeros dropped.

    A bad line raises `ValueError(fault, lines before it, column, word)`.
    """
