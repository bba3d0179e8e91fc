"""These functions combine layers that often go together."""

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F

from oarlock.base.errors import ArgumentError
from oarlock.compat.graph.variable import Value
from oarlock.compat.layers.kernels import Padding, Size
from oarlock.compat.layers.neural import batch_norm, conv2d, dropout, fc, pool2d
from oarlock.compat.layers.parameters import Attr
from oarlock.compat.layers.sequences import sequence_conv, sequence_pool

__all__ = ["glu", "img_conv_group", "scaled_dot_product_attention", "sequence_conv_pool"]
__all__ += ["simple_img_conv_pool"]


def simple_img_conv_pool(
    input: Value,
    num_filters: int,
    filter_size: Size,
    pool_size: Size,
    pool_stride: Size,
    pool_padding: Padding = 0,
    pool_type: str = "max",
    global_pooling: bool = False,
    conv_stride: Size = 1,
    conv_padding: Padding = 0,
    conv_dilation: Size = 1,
    conv_groups: int = 1,
    param_attr: Attr = None,
    bias_attr: Attr = None,
    act: str | None = None,
    use_cudnn: bool = True,
) -> Value:
    """Apply a convolution, its activation, and a pool."""
    settings = conv_stride, conv_padding, conv_dilation, conv_groups, param_attr, bias_attr
    features = conv2d(input, num_filters, filter_size, *settings, act=act)
    return pool2d(features, pool_size, pool_type, pool_stride, pool_padding, global_pooling)


def img_conv_group(
    input: Value,
    conv_num_filter: Sequence[int],
    pool_size: Size,
    conv_padding: Any = 1,
    conv_filter_size: Any = 3,
    conv_act: str | None = None,
    param_attr: Attr = None,
    conv_with_batchnorm: Any = False,
    conv_batchnorm_drop_rate: Any = 0.0,
    pool_stride: Size = 1,
    pool_type: str = "max",
    use_cudnn: bool = True,
) -> Value:
    """Apply convolutions, each perhaps with batch norm and dropout, and a pool.

    A setting may be a list, with an entry for each convolution.
    """
    given = (
        conv_padding,
        conv_filter_size,
        param_attr,
        conv_with_batchnorm,
        conv_batchnorm_drop_rate,
    )
    settings = [x if isinstance(x, list | tuple) else [x] * len(conv_num_filter) for x in given]
    if any(len(each) != len(conv_num_filter) for each in settings):
        raise ArgumentError(f"A list of settings needs {len(conv_num_filter)} entries here.")
    for count, padding, size, attr, normalises, rate in zip(
        conv_num_filter, *settings, strict=True
    ):
        act = None if normalises else conv_act
        input = conv2d(input, count, size, padding=padding, param_attr=attr, act=act)
        if normalises:
            input = batch_norm(input, conv_act)
            input = dropout(input, rate) if rate else input
    return pool2d(input, pool_size, pool_type, pool_stride)


def sequence_conv_pool(
    input: Value,
    num_filters: int,
    filter_size: int,
    param_attr: Attr = None,
    act: str | None = "sigmoid",
    pool_type: str = "max",
    bias_attr: Attr = None,
) -> Value:
    """Apply `sequence_conv`, and then `sequence_pool`."""
    attrs = {"param_attr": param_attr, "bias_attr": bias_attr}
    return sequence_pool(
        sequence_conv(input, num_filters, filter_size, act=act, **attrs), pool_type
    )


def glu(input: Value, dim: int = -1) -> Value:
    """Return the first half along `dim`, times the sigmoid of the second."""
    return F.glu(input, dim)


def scaled_dot_product_attention(
    queries: Value, keys: Value, values: Value, num_heads: int = 1, dropout_rate: float = 0.0
) -> Value:
    """Compute attention over inputs of shape `[batch, steps, width]`.

    With several heads, each input is first projected by an `fc`.
    """
    q, k, v = (
        (fc(x, x.shape[-1], 2) if num_heads > 1 else x)
        .unflatten(-1, (num_heads, -1))
        .transpose(1, 2)
        for x in (queries, keys, values)
    )
    weights = (q * q.shape[-1] ** -0.5 @ k.transpose(2, 3)).softmax(-1)
    weights = dropout(weights, dropout_rate) if dropout_rate else weights
    return (weights @ v).transpose(1, 2).flatten(2)
