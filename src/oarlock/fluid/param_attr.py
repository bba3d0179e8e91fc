"""`paddle.fluid.param_attr`."""

from oarlock.layers.parameters import ParamAttr, WeightNormParamAttr

__all__ = ["ParamAttr", "WeightNormParamAttr"]
