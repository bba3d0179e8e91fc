"""This module infers a call's result types, by trying it on dummy tensors of two sizes.

A size that differs between the trials is a free axis.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from oarlock.compat.graph.free_size import FREE, FreeSize
from oarlock.compat.graph.program import DEVICE
from oarlock.compat.graph.variable import Variable
from oarlock.graph import _torch
from oarlock.graph.program import TensorType

#: All numbers up to 10 divide this size. A meta tensor costs nothing, however large it is.
_TRIAL = 2520
TRIAL_SIZES = _TRIAL, 2 * _TRIAL
_MOST_REAL_ELEMENTS = 10**7


def leaves_of(tree: Any) -> list[Any]:
    found: list[Any] = []
    map_aggregate(tree, found.append)
    return found


def trial_results(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Any, Any]:
    """Return the call's results at both sizes. If no attempt works, raise the first one's error."""
    errors = []
    for device, sizes in _attempts(leaves_of((args, kwargs))):
        try:
            with _torch.without_overrides(), torch.random.fork_rng([]), torch.no_grad():
                small, large = (
                    function(*given[0], **given[1])
                    for fill, size in enumerate(sizes)
                    for given in [dummy_values((args, kwargs), torch.device(device), size, fill)]
                )
            return small, large
        except Exception as error:
            errors.append(error)
    errors[0].args = (str(errors[0]).replace(str(_TRIAL), str(FREE)),)
    raise errors[0]


def type_from(small: Tensor, large: Tensor) -> TensorType:
    sizes = zip(small.shape, large.shape, strict=True)
    return TensorType(tuple(x if x == y else FREE for x, y in sizes), small.dtype)


def unclamped(
    type: TensorType, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> TensorType:
    """Correct a slice's type.

    `x[:10]` and `table[:n]` have one size in both trials, but are shorter if n is small.
    """
    try:
        with _torch.without_overrides():
            given = dummy_values((args, kwargs), torch.device("meta"), 1, 0)
            least = function(*given[0], **given[1]).shape
    except (IndexError, RuntimeError):  # another axis is indexed by a number
        return type
    sizes = zip(type.shape, least, strict=True)
    return TensorType(tuple(x if x in (y, 1) else FREE for x, y in sizes), type.dtype)


def value_at(size: FreeSize, length: int) -> Any:
    """Return the size's value if all free axes have that length."""
    with _torch.without_overrides():
        return dummy_values(size, torch.device("meta"), length, 0)


def _attempts(leaves: list[Any]) -> Iterator[tuple[str, tuple[int, int]]]:
    yield "meta", TRIAL_SIZES
    # A reshape may need the free axis to be a multiple of something.
    factors = [x for x in leaves if type(x) is int and 0 < x < 2**16]
    multiple = math.prod(set(factors))
    yield "meta", (multiple, 2 * multiple)
    # It may have to match another operand's fixed one.
    shapes = [
        each.tensor_type.shape for each in leaves if isinstance(each, Variable) and each.tensor_type
    ]
    sizes = [x for shape in shapes for x in shape]
    # Or a reshape may need just one size.
    sizes += [math.prod(factors) // -math.prod(x) for x in shapes[:1] if math.prod(x) < 0]
    for size in dict.fromkeys(x for x in sizes if x > 1):
        yield "meta", (size, size)
    # The result's shape may depend on values.
    if sum(math.prod(4 if x == FREE else x for x in each) for each in shapes) < _MOST_REAL_ELEMENTS:
        yield "cpu", (2, 4)


def dummy_values(tree: Any, device: torch.device, size: int, fill: int) -> Any:
    def one(leaf: Any) -> Any:
        if isinstance(leaf, FreeSize):
            return leaf.function(*map_aggregate(tuple(leaf.args), one))
        if not isinstance(leaf, Variable):
            return leaf
        if leaf.tensor_type is None:
            return device if leaf.name == DEVICE else None
        shape = [size if each == FREE else each for each in leaf.tensor_type.shape]
        if device.type == "meta":
            return torch.empty(shape, dtype=leaf.dtype, device=device)
        return torch.full(shape, fill, dtype=leaf.dtype, device=device)

    return map_aggregate(tree, one)
