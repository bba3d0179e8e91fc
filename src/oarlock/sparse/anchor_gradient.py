"""This module makes one number behave as the gradient of all of a table's rows.

PyTorch sees a table as a parameter of one element, the *anchor*. The anchor's gradient holds the
2-norm of the rows' gradient, so clipping by norm counts the rows, and whatever scales that number
scales them: clipping, a `GradScaler`, and `zero_grad`. Any other call is carried out on the rows
themselves, or is refused.
"""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from oarlock.base._torch import ignoring_subclasses, uncompiled
from oarlock.base.errors import UsageError
from oarlock.base.tensor_methods import is_in_place, is_query, name_of
from oarlock.sparse.gradient import GradientTerms, SummedGradient, TableGradient
from oarlock.sparse.ids import ByIds, summed

# These sets name functions without `_foreach_` and without the underscore of an in-place call.
#: They do not look at the value.
_METADATA = {"__repr__", "__format__", "__dir__", "is_set_to", "data_ptr", "untyped_storage"}
_METADATA |= {"zeros_like", "empty_like", "ones_like", "new_zeros", "new_ones", "record_stream"}
_COPIES = {"data", "detach", "clone", "contiguous", "to", "type", "type_as", "cpu", "cuda"}
_COPIES |= {"float", "double", "half", "bfloat16"}
_PRODUCTS = {"mul", "__mul__", "__rmul__", "multiply"}
_SCALINGS = {*_PRODUCTS, "div", "__truediv__", "divide", "true_divide", "neg", "zero"}
_UNSCALE = "_amp_foreach_non_finite_check_and_unscale"
_NORMS = {"norm", "linalg_norm", "linalg_vector_norm"}
#: The norm answers these, so they need not fetch any rows.
_OF_THE_NORM = {"item", "__float__", "isnan", "isinf", "isfinite"}
_CLAMPS = {"clamp", "clip", "clamp_min", "clamp_max"}
#: A script calls these to make a new gradient, which could not reach the rows.
_REPLACING = {*_CLAMPS, "hardtanh", "minimum", "maximum", "sign", "tanh", "add", "sub"}
#: These modules only pass a call on to `__torch_function__`.
_FORWARDING = (__name__, "torch.overrides", "torch._tensor", "torch._dynamo.eval_frame")
#: These get the plain number. An optimizer's arithmetic on the anchor means nothing, since a hook
#: steps the rows afterwards, and the compiler only inspects the tensor.
_PASSED = ("torch.optim.", "torch._dynamo.", "torch._subclasses.")


class AnchorGradient(Tensor):
    """A tensor of this class holds the norm of a table's gradient, and knows its rows."""

    gradient: TableGradient
    #: It is None inside a hook on the anchor, where the rows have not been summed yet.
    value: SummedGradient | None

    @classmethod
    def __torch_function__(
        cls,
        func: Any,
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        return uncompiled(_call)(func, args, kwargs or {})

    def __reduce_ex__(self, protocol: Any) -> Any:
        with ignoring_subclasses():
            return self.as_subclass(Tensor).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()


def marked(tensor: Any, gradient: TableGradient, value: SummedGradient | None) -> Tensor:
    """Turn the tensor itself into an `AnchorGradient`, which is cheaper than `as_subclass`."""
    tensor.gradient, tensor.value, tensor.__class__ = gradient, value, AnchorGradient
    return tensor  # type: ignore[no-any-return]


def terms_of(norm: Tensor, gradient: TableGradient) -> GradientTerms:
    """Return the gradient that `norm` stands for, scaled as `norm` has been."""
    with ignoring_subclasses():
        now = norm.item()
        if isinstance(norm, AnchorGradient):
            return _value_of(norm).scaled_to(now)
    if now not in (0, gradient.latest.norm):
        raise _out_of_reach("An assignment")
    return gradient.latest.terms if now else GradientTerms()


def accumulate(norm: Tensor, gradient: TableGradient) -> Tensor:
    """Add the rows of this backward pass to what `norm` stands for, and write the new norm."""
    with ignoring_subclasses():
        rows, averaged = terms_of(norm, gradient) if norm.item() else GradientTerms()
    parts = [rows] * bool(rows) + gradient.take_fresh()
    rows = summed(parts) if parts else None  # type: ignore[arg-type]
    size = float(torch.linalg.vector_norm(rows.rows)) if rows else 0.0
    return assign(norm, gradient, GradientTerms(rows, averaged), size)


def assign(
    norm: Tensor,
    gradient: TableGradient,
    terms: GradientTerms,
    size: float,
    fetch_mean: Callable[[], list[ByIds]] = list,
) -> Tensor:
    """Make `norm` stand for `terms`, whose 2-norm is `size`."""
    with ignoring_subclasses():
        rounded = norm.fill_(size).item()
    gradient.latest = SummedGradient(terms, rounded, fetch_mean)
    return marked(norm, gradient, gradient.latest)


def _call(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    with ignoring_subclasses():
        if _caller().startswith(_PASSED) or is_query(name := name_of(func)):
            return func(*args, **kwargs)
        writes, stem = is_in_place(name), name.removeprefix("_foreach_")
        stem = stem.removesuffix("_") if writes and not stem.startswith("__") else stem
        if stem in _PRODUCTS and not writes and args[1:] and not _norms_in(args[0]):
            args = args[1], args[0], *args[2:]  # `factor * grad` is `grad * factor`
        first, others = args[0] if args else None, [*args[1:], *kwargs.values()]
        norms = _norms_in(first)
        if stem in _METADATA:
            return func(*args, **kwargs)
        if norms and others and stem in ("data", "copy"):
            return _overwritten(norms[0], others[0], lambda: func(*args, **kwargs))
        if stem in _COPIES:
            return _for_each(first, func(*args, **kwargs))
        if any(each.value is None for each in _norms_in([first, *others])):
            raise _out_of_reach(f"In a hook, or after autograd.grad, {name}")
        if norms and not _norms_in(others):
            if stem in _SCALINGS or (stem == "nan_to_num" and all(map(torch.isfinite, norms))):
                return _for_each(first, func(*args, **kwargs))
            order = others[0] if args[1:] else kwargs.get("ord", kwargs.get("p"))
            if stem in (*_OF_THE_NORM, _UNSCALE) or (stem in _NORMS and order in (None, 2, "fro")):
                return func(*args, **kwargs)
            if writes and stem in _CLAMPS and all(map(_is_current, norms)):
                return _clamped(norms, stem, func, args, kwargs)
        mixes = any(
            type(x) is not AnchorGradient and getattr(x, "ndim", 0) for x in (first, *others)
        )
        if writes or mixes or stem in _REPLACING or stem == "nan_to_num":
            raise _out_of_reach(name)
        return func(*_with_rows(args), **{key: _with_rows(x) for key, x in kwargs.items()})


def _caller() -> str:
    """Return the name of the module whose code has made the current call on a tensor."""
    frame = sys._getframe(1)
    while (name := frame.f_globals.get("__name__", "")).startswith(_FORWARDING) and frame.f_back:
        frame = frame.f_back
    return str(name)


def _norms_in(tree: Any) -> list[AnchorGradient]:
    if isinstance(tree, list | tuple):
        return [norm for each in tree for norm in _norms_in(each)]
    return [tree] if isinstance(tree, AnchorGradient) else []


def _for_each(operand: Any, result: Any) -> Any:
    """Let the results of a scaling or a copy stand for the rows of their operands."""
    if isinstance(operand, list | tuple) and isinstance(result, list | tuple):
        return type(result)(map(_for_each, operand, result))
    if isinstance(operand, AnchorGradient) and type(result) is Tensor:
        if result.shape != operand.shape:
            raise _out_of_reach("A product with a larger tensor")
        return marked(result, operand.gradient, _current(operand).value)
    return result


def _is_current(norm: AnchorGradient) -> bool:
    """Return whether it shares the memory of the anchor's gradient, as its `.data` does."""
    anchor = norm.gradient.anchor()
    return (
        anchor is not None
        and isinstance(anchor.grad, AnchorGradient)
        and (anchor.grad is norm or anchor.grad.is_set_to(norm))
    )


def _current(norm: AnchorGradient) -> AnchorGradient:
    return norm.gradient.anchor().grad if _is_current(norm) else norm  # type: ignore[return-value, union-attr]


def _value_of(norm: AnchorGradient) -> SummedGradient:
    if (value := _current(norm).value) is None:
        raise _out_of_reach("What a hook or autograd.grad returns")
    if value.terms.averaged and value is not norm.gradient.latest:
        raise UsageError(
            "This is a table's gradient of an earlier backward pass, whose rows the servers no "
            "longer hold. Use it before the next backward pass."
        )
    return value


def _with_rows(tree: Any) -> Any:
    """Replace each `AnchorGradient` by the gradient of the rows that were looked up."""
    if type(tree) in (list, tuple):
        return type(tree)(map(_with_rows, tree))
    if not isinstance(tree, AnchorGradient):
        return tree
    rows, averaged = terms_of(tree, tree.gradient)
    means = _value_of(tree).fetch_mean() if averaged else []
    parts = [rows] * bool(rows) + [ByIds(x.ids, x.rows * averaged) for x in means]
    values = summed(parts).rows if parts else tree.new_zeros(0, 1)  # type: ignore[arg-type]
    with torch.inference_mode():  # a write through a view of this copy raises, and is not lost
        return values.to(tree, copy=True) if len(values) else tree.new_zeros(1, 1)


def _overwritten(norm: AnchorGradient, source: Tensor, write: Callable[[], Any]) -> Any:
    if isinstance(source, AnchorGradient):
        value = _value_of(source)
    elif source.any() and not source.equal(norm):
        raise _out_of_reach("An assignment")
    else:
        value = _value_of(norm)
    norm.value = _current(norm).value = value
    return write()


def _clamped(
    norms: Sequence[AnchorGradient],
    method: str,
    func: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> Any:
    terms = [terms_of(each, each.gradient) for each in norms]
    if any(each.averaged for each in terms):
        raise UsageError(
            "The servers hold this table's gradient, so it cannot be clipped by value here. Clip "
            "it by norm, or leave the table's parameter out."
        )
    result = func(*args, **kwargs)  # its list may have other tensors too
    for norm, (rows, _) in zip(norms, terms, strict=True):
        rows = rows and ByIds(rows.ids, getattr(rows.rows, method)(*args[1:], **kwargs))
        size = float(rows.rows.norm()) if rows else 0.0
        assign(_current(norm), norm.gradient, GradientTerms(rows), size)
    return result


def _out_of_reach(what: str) -> UsageError:
    return UsageError(
        f"{what} cannot reach a SparseEmbedding's rows through its parameter's gradient, which is "
        "only their norm. After backward, read or scale it, or use clip_grad_norm_, "
        "clip_grad_value_, grad.clamp_ or GradientClipByValue, and let an optimizer step. Or leave "
        "the table's parameter out."
    )
