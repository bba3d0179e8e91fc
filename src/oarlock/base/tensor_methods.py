"""These helpers classify the functions that a tensor subclass's `__torch_function__` is given."""

from typing import Any

#: These attributes, unlike all others, are views of the tensor's values.
_VIEW_ATTRIBUTES = {"data", "T", "mT", "H", "mH", "real", "imag"}
_QUERIES = {
    *("attribute", "__len__", "__hash__", "size", "dim", "ndimension", "stride", "numel"),
    *("nelement", "element_size", "storage_offset", "get_device", "is_contiguous", "is_complex"),
    *("is_floating_point", "requires_grad_", "register_hook"),
    *("register_post_accumulate_grad_hook", "_has_compatible_shallow_copy_type"),
}


def name_of(function: Any) -> str:
    """
    >>> from torch import Tensor
    >>> [name_of(x) for x in (Tensor.add_, Tensor.data.__set__, Tensor.shape.__get__)]
    ['add_', 'data', 'attribute']
    """
    name: str = getattr(function, "__name__", "")
    if name in ("__get__", "__set__"):
        name = getattr(function.__self__, "__name__", "")
        return name if name in _VIEW_ATTRIBUTES else "attribute"
    return name


def is_query(name: str) -> bool:
    """Return whether a call of that name has nothing to do with the tensor's values."""
    return name in _QUERIES


def is_in_place(name: str) -> bool:
    """Return whether a call of that name writes to its first argument."""
    if name.startswith("__"):
        return name in ("__setitem__", "__iand__", "__ior__", "__ixor__")
    return name.endswith("_")
