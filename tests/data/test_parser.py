"""The C parser, against Python's reading of the same text. `make sanitize` runs this too."""

import math
import random
import re
import struct
from fractions import Fraction

import numpy as np
import pytest
from slot_files import EXAMPLE, LINE, SLOTS, examples_in, opened, plainly_read

import oarlock.distributed as dist
from oarlock._native import slots as native
from oarlock.base.errors import SlotFormatError

FLOAT = re.compile(rb"[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity|nan)", re.IGNORECASE)


def parse(text, layout, drops_zeros=False):
    """From memory that ends with the text, so that the sanitizer sees a read of one byte more."""
    return native.parse(np.frombuffer(text, np.uint8).copy(), layout, drops_zeros)


def random_id(rng):
    edges = [0, 0, 2**63 - 1, 2**63, 2**64 - 1, -(2**63), 10**19, 10**19 - 1]
    number = rng.choice(
        [rng.choice(edges), rng.getrandbits(rng.randint(1, 64)), -rng.randrange(99)]
    )
    return rng.choice(["{}", "{}", "{:+}", "{:025}"]).format(number)


def random_float(rng):
    number = rng.choice([0, rng.random(), rng.gauss(0, 1) * 10.0 ** rng.randint(-46, 37)])
    return rng.choice(["{}", "{:f}", "{:.3f}", "{:g}", "{:+.8E}", "{:.0f}.", "{:.25f}"]).format(
        number
    )


def random_slots(rng):
    shapes = [((1,), 1), ((1,), 1), ((1,), 0), ((3,), 0), ((2, 2), 0)]
    return [
        dist.Slot(f"slot{index}", shape, rng.choice(["int64", "float32"]), level)
        for index, (shape, level) in enumerate(rng.choices(shapes, k=rng.randint(1, 5)))
    ]


def random_text(rng, slots, lines):
    text, longest = "", rng.choice([1, 2, 9])
    for _ in range(lines):
        for slot in slots:
            count = rng.randint(1, longest) if slot.is_sparse else math.prod(slot.shape[1:])
            draw = random_float if slot.dtype.is_floating_point else random_id
            for word in [str(count), *(draw(rng) for _ in range(count))]:
                text += word + rng.choice([" ", " ", " ", "\t", "  "])
        text = rng.choice([text, text.rstrip()]) + rng.choice(["\n", "\n", "\r\n", "\n \n\t"])
    return rng.choice([text, text.rstrip()])


@pytest.mark.parametrize("seed", range(25))
def test_random_files_read_as_in_plain_python(kind, seed, write, small_chunks):
    rng = random.Random(seed)
    slots, size = random_slots(rng), rng.randint(1, 9)
    texts = [random_text(rng, slots, rng.randrange(20)) for _ in range(rng.randint(1, 4))]
    settings = {"use_var": slots, "batch_size": size, "thread_num": rng.randint(1, 3)}
    batches = list(opened(write(*texts), kind, **settings))
    expected = plainly_read("\n".join(texts), slots, drops_zeros=kind == "InMemoryDataset")
    assert [examples_in([each]) for each in batches] == [
        expected[first : first + size] for first in range(0, len(expected), size)
    ]


def test_floats_beside_a_tie_round_to_the_nearer_side():
    """By way of a double, they would be rounded twice."""
    rng, words, expected = random.Random(0), [], []
    for _ in range(2000):
        below = np.float32(rng.uniform(1, 10) * 10.0 ** rng.randint(-9, 9))
        above = np.nextafter(below, np.float32(np.inf))
        tie = (float(below) + float(above)) / 2
        word = f"{tie:.{rng.randint(7, 22)}e}"
        words.append(word)
        expected.append(tie if Fraction(word) == tie else below if Fraction(word) < tie else above)
    _, [(values, _)] = parse(f"2000 {' '.join(words)}".encode(), [("f", 2000)])
    np.testing.assert_array_equal(np.frombuffer(values, np.float32), np.float32(expected))


def strictly_read(line, layout):
    """Each column's bytes, or None if the line is malformed."""
    words, columns = re.findall(rb"[^ \t\r]+", line), []
    for kind, width in layout:
        count = int(words.pop(0)) if words and words[0].isdigit() else 0
        if not 0 < count <= len(words) or count != (1 if kind == "w" else width or count):
            return None
        columns.append([strict_value(words.pop(0), kind) for _ in range(count)])
    return None if words or any(None in each for each in columns) else [*map(b"".join, columns)]


def strict_value(word, kind):
    if kind == "i":
        fits = re.fullmatch(rb"[+-]?\d+", word) and -(2**63) <= int(word) < 2**64
        return struct.pack("=Q", int(word) % 2**64) if fits else None
    if kind == "f":
        fits = FLOAT.fullmatch(word) and (b"n" in word.lower() or abs(float(word)) < 3.4028235e38)
        return struct.pack("=f", float(word)) if fits else None
    return word


@pytest.mark.quick_with(seed=0)
@pytest.mark.parametrize("seed", range(4))
def test_damaged_lines_are_refused_or_read_as_in_plain_python(seed):
    rng, refusals = random.Random(seed), 0
    layout = [("w", 0), ("i", 1), ("f", 2), ("i", 0), ("f", 0)]
    scraps = [*b"0 1 9 - + . e E e99 nan inf 0x 65536 \0 \xff : /".split(), b" ", b"\t", b"\r", b""]
    for _ in range(2500):
        line = bytearray(b"1 id " + random_text(rng, SLOTS, 1).strip().encode())
        for _ in range(rng.randint(1, 2)):
            at = rng.randrange(len(line) + 1)
            scrap = rng.choice([rng.choice(scraps), b"7" * rng.randrange(24), rng.randbytes(1)])
            line[at : at + rng.choice([0, 0, 1, 3, 999])] = scrap.replace(b"\n", b"")
        text = b"1" + bytes(line[1:])
        if expected := strictly_read(text, layout):
            assert [values for values, _ in parse(text, layout)[1]] == expected, text
        else:
            refusals += 1
            with pytest.raises(ValueError, match=r"line |bad |wrong "):
                parse(text, layout, drops_zeros=True)
    assert 500 < refusals < 2300


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("1 1 2 0.5", ", slot 'dense': the line ends too soon"),
        ("1 1 2 0.5 -2 1 7", ", slot 'weights': the line ends too soon"),
        ("1 1 3 1 2 3 1 7 1 1", ", slot 'dense': it takes 2 values, but its count is '3'"),
        ("1 1 2 1 2 0 1 1", ", slot 'words': it must begin with a count from 1 to 65,535, not '0'"),
        ("1 1 2 1 2 -1 7 1 1", ", slot 'words': it must begin with a count"),
        ("1 1 2 1 2 65536 7 1 1", ", slot 'words': it must begin with a count"),
        (f"1 1 2 1 2 {2**64 + 1} 7 1 1", ", slot 'words': it must begin with a count"),
        ("1 yes 2 1 2 1 7 1 1", ", slot 'label': 'yes' is not a whole number"),
        ("1 1.0 2 1 2 1 7 1 1", ", slot 'label': '1.0' is not a whole number"),
        (f"1 1 2 1 2 1 {2**64} 1 1", f", slot 'words': '{2**64}' is not a whole number"),
        ("1 1 2 0,5 2 1 7 1 1", ", slot 'dense': '0,5' is not a number"),
        ("1 1 2 1e39 2 1 7 1 1", ", slot 'dense': '1e39' is not a number that fits in a float32"),
        (f"1 1 2 {'1' * 999} 2 1 7 1 1", f", slot 'dense': '{'1' * 40}'... is not a number"),
        (LINE.strip() + " 1 5", ": '1' follows slot 'weights', which is the last"),
        ((LINE * 2).replace("\n", "\r"), ": it has a carriage return inside"),
    ],
)
def test_a_malformed_line_is_named(kind, line, complaint, write, small_chunks):
    files = write(LINE * 9, LINE * 20 + f"\n{line}\n" + LINE * 9)
    with pytest.raises(SlotFormatError, match=re.escape(f"{files[1]}, line 22{complaint}")):
        list(opened(files, kind, thread_num=2))


def test_the_limits_themselves_are_allowed(write):
    longest = LINE.strip().ljust(native.MAX_LINE) + "\n"
    most = "1 1 2 0.5 -2 65535" + " 7" * 65535 + " 1 0.25\n"
    first, second = examples_in(opened(write(longest + most)))
    assert (first, second[2]) == (EXAMPLE, (7,) * 65535)


def test_an_endless_line_is_refused(kind, write):
    with pytest.raises(SlotFormatError, match=r"line 1 .* longer than the limit of 16"):
        list(opened(write(""), kind, pipe_command="cat /dev/zero"))
