"""PyTorch's private interfaces that the servers' trainers use. Tried on 2.11 and 2.13."""

from torch import Tensor


def writes_to(tensor: Tensor) -> int:
    """It grows whenever the tensor is changed in place."""
    return tensor._version
