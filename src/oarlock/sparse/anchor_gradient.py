"""The anchor's gradient, as a script sees it: the norm of the rows'.

Scaling that number scales the rows, but to bound it is not to bound them. So it notices.
"""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from oarlock.base._torch import ignoring_subclasses
from oarlock.base.errors import UsageError
from oarlock.base.tensor_methods import name_of

if TYPE_CHECKING:
    from oarlock.sparse.gradient import TableGradient

_BOUNDING = {"clamp", "clip", "clamp_min", "clamp_max"}
#: What they make of a norm says nothing of what they would make of the rows.
_NOT_LINEAR = {*_BOUNDING, "hardtanh", "minimum", "maximum", "sign", "tanh"}
_NOT_IN_PLACE = {*_NOT_LINEAR, "add", "sub", "addcmul", "addcdiv", "normal"}
#: Their results are norms of the rows too, which a script may assign to `grad`.
_SCALING = {"mul", "__mul__", "__rmul__", "multiply", "div", "__truediv__", "divide", "neg"}
_SCALING |= {"data", "detach", "clone", "contiguous", "nan_to_num", "to", "type", "type_as"}
_SCALING |= {"cpu", "cuda", "float", "double", "half", "bfloat16", "_foreach_mul", "_foreach_div"}
_PRODUCTS = {Tensor.mul, Tensor.__mul__, torch.mul}
_NORMS = {"norm", "linalg_norm", "linalg_vector_norm", "_foreach_norm"}


class AnchorGradient(Tensor):
    #: None for what a hook on the anchor is given, when the rows have yet to be summed.
    gradient: "TableGradient | None"

    @staticmethod
    def of(anchors: Tensor, gradient: "TableGradient | None") -> "AnchorGradient":
        with ignoring_subclasses():
            norm = anchors.as_subclass(AnchorGradient)
        norm.gradient = gradient
        return norm

    @classmethod
    def __torch_function__(
        cls,
        func: Any,
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        first, kwargs = args[0] if args else None, kwargs or {}
        with ignoring_subclasses():
            if type(first) is Tensor:  # as in an optimizer's arithmetic
                result = func(*args, **kwargs)
                is_scaled = func in _PRODUCTS and type(args[-1]) is AnchorGradient
                return _like(args[-1], result) if is_scaled else result
            name, operands = name_of(func), first if isinstance(first, list | tuple) else [first]
            norms = [each for each in operands if type(each) is AnchorGradient]
            if norms and (method := _bounding_method(name, norms)):
                return _bounded(norms, method, func, args, kwargs)
            others = [*args[1:], *kwargs.values()]
            if norms and name in ("data", "copy_") and others:
                check_scaled(others[0], unless=norms[0])
            result = func(*args, **kwargs)
            if name in _NORMS:
                order = args[1] if args[1:] else kwargs.get("ord", kwargs.get("p"))
                return _for_each(first, result, functools.partial(_norm_of_rows, order))
            if name in _SCALING and AnchorGradient not in map(type, others):
                return _for_each(first, result, _like)
            return result

    def __reduce_ex__(self, protocol: Any) -> Any:
        with ignoring_subclasses():
            return self.as_subclass(Tensor).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()


def check_scaled(assigned: Tensor, unless: Tensor | float) -> None:
    """Of what takes the place of the anchor's gradient, unless that is zero or the same number."""
    if type(assigned) is not AnchorGradient and assigned.any() and (assigned != unless).any():
        raise _out_of_reach("An assignment")


def _for_each(operands: Any, results: Any, convert: Callable[[Any, Any], Any]) -> Any:
    if isinstance(operands, list | tuple):
        return type(results)(_for_each(*x, convert) for x in zip(operands, results, strict=True))
    return convert(operands, results) if type(operands) is AnchorGradient else results


def _like(norm: AnchorGradient, result: Any) -> Any:
    return AnchorGradient.of(result, norm.gradient) if type(result) is Tensor else result


def _norm_of_rows(order: float | str | None, norm: AnchorGradient, result: Tensor) -> Tensor:
    if order in (None, 2, "fro"):
        return result
    if norm.gradient is None:
        raise _out_of_reach("A hook's norm")
    return result.fill_(norm.gradient.norm(norm, float(order)))


def _bounding_method(name: str, norms: Sequence[AnchorGradient]) -> str | None:
    """None if the call leaves the norms alone, or scales them."""
    name = name.removeprefix("_foreach_")
    stem, is_in_place = name.removesuffix("_"), name.endswith("_")
    if stem not in (_NOT_IN_PLACE if is_in_place else _NOT_LINEAR):
        return None
    if is_in_place and stem in _BOUNDING and all(map(_is_current, norms)):
        return stem
    raise _out_of_reach(name)


def _is_current(norm: AnchorGradient) -> bool:
    """To bound a copy must not bound the rows."""
    anchor = norm.gradient and norm.gradient.anchor()
    return isinstance(anchor, Tensor) and anchor.grad is not None and anchor.grad.is_set_to(norm)


def _out_of_reach(name: str) -> UsageError:
    return UsageError(
        f"{name} cannot reach a SparseEmbedding's rows through its parameter's gradient, which is "
        "only their norm. After backward, scale it, or use clip_grad_norm_, clip_grad_value_ or "
        "grad.clamp_. Or leave the table's parameter out."
    )


def _bounded(
    norms: Sequence[Any], method: str, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    earlier = [each.clone() for each in norms]
    result = func(*args, **kwargs)  # its list may have other tensors too
    for norm, value in zip(norms, earlier, strict=True):
        norm.gradient.bound(norm.copy_(value), operator.methodcaller(method, *args[1:], **kwargs))
    return result
