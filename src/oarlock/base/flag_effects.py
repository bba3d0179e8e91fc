"""Some flags change PyTorch's own settings."""

import functools

import torch

from oarlock.base._torch import NanCheck
from oarlock.base.flags import attach_effect


@functools.cache
def apply_flags() -> None:
    """Put the flags into effect, now and whenever they are set."""
    attach_effect("FLAGS_check_nan_inf", NanCheck().switch)
    attach_effect("FLAGS_cpu_deterministic", torch.use_deterministic_algorithms)
    attach_effect("FLAGS_cudnn_deterministic", _make_cudnn_deterministic)
    attach_effect("FLAGS_paddle_num_threads", torch.set_num_threads)


def _make_cudnn_deterministic(on: bool) -> None:
    torch.backends.cudnn.deterministic = on
