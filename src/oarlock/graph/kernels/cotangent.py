"""This operator brings the gradient of one of a program's results into its backward pass."""

from collections.abc import Sequence

from torch import Tensor


def cotangent(like: Tensor, index: int, given: Sequence[Tensor] = ()) -> Tensor:
    """Return one of the gradients that the caller has resumed the program with.

    It is sharded as the result is, which is all that `like` is for.
    """
    return given[index]
