"""These helpers format tensors, mismatched calls and stack frames for error messages."""

from collections.abc import Mapping, Sequence
from types import FrameType

import torch

from oarlock.base.dtypes import dtype_name
from oarlock.base.sites import LIBRARIES
from oarlock.base.words import name_ranks

_MOST_FRAMES = 12
RAN_OUT = "It may have run out of batches before the others."


def describe_tensor(dtype: torch.dtype, shape: Sequence[int]) -> str:
    return f"{dtype_name(dtype)}{list(shape)}"


def frames_of(frame: FrameType | None) -> list[str]:
    """Format a stack, innermost frame last.

    Of each run of frames in oarlock or PyTorch, only the one that the user's code called is kept.
    """
    lines, was_library = list[str](), False
    while frame:
        code, is_library = frame.f_code, frame.f_code.co_filename.startswith(LIBRARIES)
        if is_library and was_library:
            lines.pop()
        lines.append(f'File "{code.co_filename}", line {frame.f_lineno}, in {code.co_name}')
        frame, was_library = frame.f_back, is_library
    return lines[:_MOST_FRAMES][::-1]


def table(ranks_by_call: Mapping[str, Sequence[int]]) -> str:
    """Format one line for each distinct call, with the ranks that made it."""
    labels = {call: f"{name_ranks(ranks)}:" for call, ranks in ranks_by_call.items()}
    width = max(map(len, labels.values()))
    return "\n".join(f"  {label:{width}} {call}" for call, label in labels.items())


def disagreement(which: str, group: str, ranks_by_call: Mapping[str, Sequence[int]]) -> str:
    return (
        f"The ranks disagree on {which} of {group}.\n{table(ranks_by_call)}\n"
        "Every rank in a group must make the same calls in the same order, with the same dtypes "
        "and shapes. Look for a branch that only some ranks take, or a rank with fewer batches."
    )
