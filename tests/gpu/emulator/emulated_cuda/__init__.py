"""This package makes a CPU build of PyTorch behave as if the host had H100s.

A tensor on an emulated GPU is a plain CUDA tensor to every program, but its memory is the host's
and the CPU's kernels compute it. The emulator refuses what a GPU refuses, such as operands on two
devices, and records each kernel, collective and host synchronisation. It cannot show speed, a race
between streams, or a fault in a real kernel.

`EMULATED_GPUS` is the number of GPUs, by default 1.
"""

import ctypes
import functools
import os
import warnings

from emulated_cuda.build import library


@functools.cache
def install():
    """Add the GPUs. This must come before `import torch`, which looks for them only once."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        return
    device, count = ctypes.CDLL(library()), int(os.environ.get("EMULATED_GPUS", "1"))
    device.set_device_count(count)
    from emulated_cuda import cuda_kernels, host_kernels, nccl, torch_cuda

    # This code stands for PyTorch's own, so a capture must not guard it as it does a script's.
    for module in (cuda_kernels, host_kernels, nccl, torch_cuda):
        module.__name__ = f"torch.{module.__name__}"
    cuda_kernels.register()
    host_kernels.register()
    with warnings.catch_warnings(action="ignore"):  # PyTorch warns when a kernel is replaced.
        nccl.register()
    torch_cuda.patch(device, count)
