"""This package offers the layers of `paddle.fluid.dygraph`, in PyTorch's eager mode."""

from oarlock.base.eager import grad, no_grad
from oarlock.base.left_out import explaining as _explaining
from oarlock.base.mode import in_dynamic_mode as enabled
from oarlock.compat.graph.modes import disable_static as enable_dygraph
from oarlock.compat.graph.modes import enable_static as disable_dygraph
from oarlock.compat.graph.modes import guard, to_variable
from oarlock.compat.layers.eager.layer import Layer, load_dygraph, save_dygraph
from oarlock.compat.layers.eager.nn import (
    BatchNorm,
    BilinearTensorProduct,
    Conv2D,
    Conv2DTranspose,
    Conv3D,
    Conv3DTranspose,
    Dropout,
    Embedding,
    Flatten,
    GroupNorm,
    GRUUnit,
    InstanceNorm,
    LayerList,
    LayerNorm,
    Linear,
    ParameterList,
    Pool2D,
    PRelu,
    Sequential,
)
from oarlock.fluid.dygraph import base, nn

__all__ = [
    "BatchNorm",
    "BilinearTensorProduct",
    "Conv2D",
    "Conv2DTranspose",
    "Conv3D",
    "Conv3DTranspose",
    "Dropout",
    "Embedding",
    "Flatten",
    "GRUUnit",
    "GroupNorm",
    "InstanceNorm",
    "Layer",
    "LayerList",
    "LayerNorm",
    "Linear",
    "PRelu",
    "ParameterList",
    "Pool2D",
    "Sequential",
    "base",
    "disable_dygraph",
    "enable_dygraph",
    "enabled",
    "grad",
    "guard",
    "load_dygraph",
    "nn",
    "no_grad",
    "save_dygraph",
    "to_variable",
]

__getattr__ = _explaining(__name__, __all__, "Any torch.nn.Module can be part of a Layer.")
