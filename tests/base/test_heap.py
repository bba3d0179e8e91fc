"""Freed memory is kept, so that using it again faults no pages in."""

import os
import platform
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")

SCRIPT = """
import sys, psutil
from oarlock.base import heap

heap.keep_freed(int(sys.argv[1]))
process = psutil.Process()
before = process.memory_info().rss
blocks = [None] * 100
for index in range(100):
    blocks[index] = b"x" * 2**20
blocks.clear()
print(process.memory_info().rss - before)
"""


@pytest.mark.parametrize(
    ("nbytes", "variables", "is_kept"),
    [
        (0, {}, False),
        (2**28, {}, True),
        (2**33, {}, True),
        (2**28, {"MALLOC_TRIM_THRESHOLD_": "4096"}, False),
        (2**28, {"GLIBC_TUNABLES": "glibc.malloc.mmap_threshold=4096"}, False),
    ],
)
def test_freed_memory_is_kept_if_asked_and_not_tuned(nbytes, variables, is_kept):
    command = sys.executable, "-c", SCRIPT, str(nbytes)
    held = int(subprocess.check_output(command, env=os.environ | variables))
    assert (held > 90 * 2**20) == is_kept
