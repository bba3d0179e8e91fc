"""Given the strides of a kernel's inputs, this module lays out its results and numbers its rows."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from oarlock.graph.fusion.kernel import KernelInput, KernelOutput, RowKernel
from oarlock.graph.fusion.rows import Shape

Strides: TypeAlias = tuple[int, ...]


class Walk(NamedTuple):
    """A walk visits an operand's elements in the order of these dims. The last one is the row."""

    shape: Shape
    strides: Strides

    def in_order(self, dims: Sequence[int]) -> "Walk":
        return Walk(*(tuple(each[dim] for dim in dims) for each in self))

    def merged(self, dim: int) -> "Walk | None":
        """Join a dim to the one before it, if one stride serves for both."""
        (outer, inner), (far, near) = (each[dim - 1 :][:2] for each in self)
        if 1 not in (outer, inner) and far != inner * near:
            return None
        joined = outer * inner, far if inner == 1 else near
        return Walk(*((*x[: dim - 1], y, *x[dim + 1 :]) for x, y in zip(self, joined, strict=True)))

    def with_fewest_dims(self) -> "Walk":
        """Join as many as possible of the dims that number the rows."""
        walk = self
        for dim in range(len(self.shape) - 2, 0, -1):
            walk = walk.merged(dim) or walk
        return walk


def walks_of(kernel: RowKernel, tensors: Sequence[Walk]) -> tuple[list[Walk], list[Strides | None]]:
    """Return the walk of each input and output, and each output's strides unless contiguous."""
    orders = [_order_of(each, tensors) for each in kernel.outputs]
    # The dim along which a kernel's rows run is the innermost of all its results.
    inner = None
    if kernel.is_flat and all(each.leaders for each in kernel.outputs):
        inner = next((x for x in reversed(orders[0]) if kernel.outputs[0].shape[x] > 1), None)
    walks = [_broadcast(each, tensors[each.tensor]) for each in kernel.inputs]
    results = []
    for output, order in zip(kernel.outputs, orders, strict=True):
        last = len(order) - 1 if inner is None else inner
        strides = _dense(output.shape, [*(each for each in order if each != last), last])
        walks.append(Walk(output.shape, strides))
        results.append(strides if output.leaders else None)
    # Rows may be visited in the order of memory, unless their order decides how a total rounds.
    frames = {each.shape[:-1] for each in walks}
    if len(frames) == 1 and not any(each.is_total for each in kernel.outputs):
        last = len(orders[0]) - 1 if inner is None else inner
        dims = [*(each for each in orders[0] if each != last), last]
        if kernel.is_flat:
            walks = [each._replace(shape=kernel.outputs[0].shape) for each in walks]
        walks = [each.in_order(dims) for each in walks]
    while kernel.is_flat and len(walks[0].shape) > 1:
        longer = [walk for each in walks if (walk := each.merged(len(each.shape) - 1))]
        if len(longer) < len(walks):
            break
        walks = longer
    return walks, results


def _broadcast(read: KernelInput, tensor: Walk) -> Walk:
    strides = [stride * (size != 1) for size, stride in zip(*tensor, strict=True)]
    strides += [0] * read.is_per_row
    return Walk(read.shape, (*[0] * (len(read.shape) - len(strides)), *strides))


def _order_of(output: KernelOutput, tensors: Sequence[Walk]) -> Sequence[int]:
    """Return an output's dims from the outermost in memory to the innermost."""
    dims = range(len(output.shape))
    for shape, strides in (tensors[each] for each in output.leaders):
        if all(strides[dim] or shape[dim] == 1 for dim in dims):
            return sorted(dims, key=lambda dim: (-strides[dim], shape[dim] == 1))
    return output.order or dims


def _dense(shape: Shape, order: Sequence[int]) -> Strides:
    strides, stride = [0] * len(shape), 1
    for dim in reversed(order):
        strides[dim], stride = stride, stride * shape[dim]
    return tuple(strides)
