"""Turns Criteo's click logs into slot lines: a label, 13 counts and 26 categories.

It takes the original tab-separated files, and CSV with or without a header and a leading Id.
Every fifth impression is held out for the test, and the rest are dealt out to the trainers.
"""

import csv
import itertools
import math
import sys

import xxhash

from oarlock.data.generators import MultiSlotDataGenerator

COUNTS, CATEGORIES = 13, 26
COLUMNS = 1 + COUNTS + CATEGORIES


class Criteo(MultiSlotDataGenerator):
    def __init__(self, split, trainer, trainers):
        self.is_test, self.trainer, self.trainers = split == "test", trainer, trainers
        self.numbers = itertools.count()

    def generate_sample(self, line):
        (row,) = csv.reader([line], delimiter="\t" if "\t" in line else ",")
        if not any(fields := [each.strip() for each in row]) or fields[-1].upper() == "C26":
            return
        if len(fields) not in (COLUMNS, COLUMNS + 1):
            raise ValueError(f"An impression has {COLUMNS} columns, but this has {len(fields)}.")
        label, *features = fields[-COLUMNS:]
        if label not in ("0", "1", "0.0", "1.0"):
            raise ValueError(f"A label is 0 or 1, not {label!r}.")
        group, place = divmod(next(self.numbers), 5)
        if (place == 0) == self.is_test and group % self.trainers == self.trainer:
            counts = [math.log1p(max(float(each or 0), 0)) for each in features[:COUNTS]]
            named = (f"{column}={each}" for column, each in enumerate(features[COUNTS:]))
            ids = [xxhash.xxh3_64_intdigest(each.encode()) for each in named]
            yield [("label", [float(label)]), ("counts", counts), ("ids", ids)]


if __name__ == "__main__":
    sys.stdin.reconfigure(encoding="utf-8-sig")
    Criteo(sys.argv[1], *map(int, sys.argv[2:])).run_from_stdin()
