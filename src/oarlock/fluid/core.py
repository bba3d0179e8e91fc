"""This module has what Paddle's scripts import from `paddle.fluid.core`."""

from oarlock.base.places import (
    CPUPlace,
    CUDAPinnedPlace,
    CUDAPlace,
    CustomPlace,
    IPUPlace,
    MLUPlace,
    NPUPlace,
    XPUPlace,
    get_cuda_device_count,
    is_compiled_with_cuda,
)
from oarlock.compat.graph.scope import Scope
from oarlock.sparse.lod import LoDTensor, LoDTensorArray

__all__ = [
    "CPUPlace",
    "CUDAPinnedPlace",
    "CUDAPlace",
    "CustomPlace",
    "IPUPlace",
    "LoDTensor",
    "LoDTensorArray",
    "MLUPlace",
    "NPUPlace",
    "Scope",
    "XPUPlace",
    "get_cuda_device_count",
    "is_compiled_with_cuda",
]
