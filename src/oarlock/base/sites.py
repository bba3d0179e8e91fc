"""This module finds the line of the user's program that is being run."""

import os
import sys
from pathlib import Path

import torch

LIBRARIES = (f"{Path(__file__).parents[1]}{os.sep}", f"{Path(torch.__file__).parent}{os.sep}")


def call_site() -> str:
    """Return the `file:line` of the innermost caller outside oarlock and PyTorch."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(LIBRARIES):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"
