"""`split` marks a layer's weight to be sharded across ranks. The partitioner does the rest."""

from collections.abc import Sequence

from oarlock.base.errors import ArgumentError, unknown_name
from oarlock.compat.graph.variable import Parameter, Variable
from oarlock.compat.layers import kernels
from oarlock.compat.layers.parameters import Attr, ParameterFactory


def split(
    x: Variable,
    size: Sequence[int],
    operation: str,
    axis: int = 0,
    num_partitions: int = 1,
    gather_out: bool = True,
    weight_attr: Attr = None,
    bias_attr: Attr = None,
    name: str | None = None,
) -> Variable:
    """Apply an `"embedding"` or `"linear"` layer whose weight, of shape `size`, is sharded along
    `axis`.

    Each of `num_partitions` ranks holds one shard, and all are fed the same batch. Variables stand
    for whole tensors, so `gather_out=False` only drops the bias of a layer that is sharded by rows.
    """
    if not isinstance(x, Variable):
        raise ArgumentError("split belongs to static mode. In eager mode, use shard_tensor.")
    if operation not in ("embedding", "linear"):
        raise unknown_name("operation", str(operation), ("embedding", "linear"))
    axes = [0, 1] if operation == "linear" else [0]
    if len(size) != 2 or axis not in axes:
        raise ArgumentError(
            f"{operation} takes two sizes and an axis of {axes}, not {size} and {axis}."
        )
    if not 1 <= num_partitions <= size[axis]:
        raise ArgumentError(f"{size[axis]} rows or columns cannot make {num_partitions} parts.")
    is_table = operation == "embedding"
    layer = ParameterFactory("embedding" if is_table else "fc", name, None if is_table else x.dtype)
    weight = layer.weight(weight_attr, size)
    if not isinstance(weight, Parameter):
        raise ArgumentError("split cannot shard a weight that is computed, as under weight norm.")
    weight.sharding = axis, num_partitions
    if is_table:
        return kernels.lookup_table(x, weight, None, False, name=layer.name)  # type: ignore[no-any-return]
    bias = layer.bias(bias_attr, size[1:]) if axis or gather_out else None
    if axis and bias is not None:
        bias.sharding = 0, num_partitions
    return kernels.fc(x, weight, bias, name=layer.name)  # type: ignore[no-any-return]
