"""With this folder on `PYTHONPATH`, every Python process sees emulated GPUs."""

import traceback

import emulated_cuda

try:
    emulated_cuda.install()
except Exception:  # Python would go on without GPUs, and their tests would skip.
    raise SystemExit(traceback.format_exc()) from None
