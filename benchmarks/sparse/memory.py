"""A table of width 10 is trained, to measure the peak resident memory that each row costs."""

import subprocess
import sys

from rich import box
from rich.table import Table

from benchmarks.harness.memory import rise_during
from benchmarks.sparse.tables import OPTIMIZERS, WIDTH, filled

MOST_BYTES = 40
#: The float32s of a row's values and optimizer state.
NUMBERS = {"SGD": WIDTH, "Adagrad": 2 * WIDTH, "Adam": 3 * WIDTH + 1}


def measure(name, rows):
    filled(kind := OPTIMIZERS[name][0], 20_000)  # which loads all that a step needs
    return rise_during(filled, kind, int(rows))


def table():
    result = Table("Optimizer", "Rows", "Values and state", "Beyond", "Target", box=box.MARKDOWN)
    for name, rows in [*((each, 10**7) for each in NUMBERS), ("SGD", 10**8)]:
        rise = int(subprocess.check_output([sys.executable, "-m", __name__, name, str(rows)]))
        beyond = rise / rows - 4 * NUMBERS[name]
        verdict = f"{MOST_BYTES} B: {'met' if beyond <= MOST_BYTES else 'MISSED'}"
        result.add_row(name, f"{rows:,}", f"{4 * NUMBERS[name]} B", f"{beyond:.1f} B", verdict)
    return result


if __name__ == "__main__":
    print(measure(*sys.argv[1:]))
