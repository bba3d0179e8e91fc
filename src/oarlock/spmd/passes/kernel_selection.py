"""This pass names a faster function for the calls that have one on this device.

On some CPUs oneDNN multiplies matrices faster than `torch.mm` does. On any device, calling a
stride-safe operator's Python function directly saves a trip through PyTorch's dispatcher.
"""

import torch

from oarlock.graph.kernels import onednn
from oarlock.graph.program import Program, update_meta
from oarlock.spmd.rules import strides


def select_kernels(program: Program) -> None:
    """Set `NodeMeta.kernel`. A node keeps its target, by which everything else recognises it."""
    kernels = onednn.faster_on(torch.device(program.device_type)) | strides.FUNCTIONS
    for node in program.calls():
        if kernel := kernels.get(node.target):
            update_meta(node, kernel=kernel)
