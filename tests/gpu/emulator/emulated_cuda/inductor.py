"""Triton needs a real GPU, so a region that Inductor would compile is run by PyTorch's operators.

The trace shows it as one kernel, which reads each input once and writes each result once.
"""

import contextlib
from unittest import mock

import torch

from emulated_cuda import trace
from emulated_cuda.host_kernels import nbytes, tensors_in


@contextlib.contextmanager
def emulated():
    """Without this, an emulated GPU is one that lacks Triton."""
    with (
        mock.patch("oarlock.graph.fusion.inductor.check_toolchain"),
        mock.patch.object(torch, "compile", _as_one_kernel),
    ):
        yield


def _as_one_kernel(function, **_):
    def launch(*operands):
        with trace.paused():
            results = function(*operands)
        moved = nbytes(tensors_in((operands, results)))
        trace.record(trace.Kernel("fused", results[0].dtype, moved, flops=0))
        return results

    return launch
