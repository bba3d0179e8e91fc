"""A process exits cleanly although one of our threads is inside PyTorch when the script ends."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.jobs

BUSY = """
import sys, threading, time
import torch

def work():
    sys.started.set()
    end = time.monotonic() + 1
    while time.monotonic() < end:
        torch.ones(100, 100).sum()

sys.started = threading.Event()
"""
SCRIPTS = {
    "a remote call": """
from oarlock.distributed import rpc
rpc.init_rpc("alone")
try:
    rpc.rpc_sync("alone", work, timeout=0.3)
except TimeoutError:
    pass
rpc.shutdown()
""",
    "a reader": """
from oarlock import fluid
samples = fluid.io.buffered(lambda: (each and work() for each in range(100)), 2)()
next(samples)
""",
}


@pytest.mark.parametrize("script", SCRIPTS.values(), ids=SCRIPTS)
def test_the_exit_code_is_zero(script):
    command = [sys.executable, "-c", f"{BUSY}{script}assert sys.started.wait(60)"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=100, check=False)
    assert (done.returncode, done.stderr) == (0, "")
