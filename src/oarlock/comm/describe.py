"""Words for tensors and for the line of the user's program that made a call."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from oarlock.base.dtypes import dtype_name

_LIBRARIES = (f"{Path(__file__).parents[1]}{os.sep}", f"{Path(torch.__file__).parent}{os.sep}")


def describe_tensor(dtype: torch.dtype, shape: Sequence[int]) -> str:
    return f"{dtype_name(dtype)}{list(shape)}"


def call_site() -> str:
    """`file:line` of the innermost caller outside oarlock and PyTorch."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"
