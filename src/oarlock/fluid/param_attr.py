"""This module stands in for `paddle.fluid.param_attr`."""

from oarlock.compat.layers.parameters import ParamAttr, WeightNormParamAttr

__all__ = ["ParamAttr", "WeightNormParamAttr"]
