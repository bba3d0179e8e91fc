"""This module takes views of sharded tensors, and writes through them."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from oarlock.graph import _torch
from oarlock.runtime._torch import returns_list
from oarlock.runtime.eager.kernels import Kernel, KernelCache, Result
from oarlock.runtime.eager.operands import Operands
from oarlock.runtime.values import Alias, Spec, Value
from oarlock.spmd.placement import PARTIAL, Placements, summed

aten = torch.ops.aten

_SETTING_FLAGS = (aten._conj.default, aten._neg_view.default)
_REPEATING = (aten.expand.default, aten.unfold.default, aten.as_strided.default)


class ViewCall(NamedTuple):
    """This records the call by which an alias was taken of its parent."""

    target: Any
    #: These are the arguments after the tensor.
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    kernel: Kernel
    #: This is the index of the result, if there are several.
    result: int | None


class Views:
    def __init__(self, kernels: KernelCache, operands: Operands) -> None:
        self._kernels, self._operands = kernels, operands

    def current(self, alias: Alias) -> Value:
        if alias.version != alias.writes[0]:
            assert alias.parent is not None
            view: ViewCall = alias.taken_by
            taken = self._taken(view, self.current(alias.parent))
            alias.value, alias.version = taken[view.result or 0], alias.writes[0]
        return alias.value

    def value_of(self, tensor: Tensor) -> Value:
        if (alias := self._operands.alias_of(tensor)) is None:
            return self._operands.plain_value(tensor)
        return alias.value if alias.version == alias.writes[0] else self.current(alias)

    def take(self, parent: Alias, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Return the view's alias, or a list of them.

        The first of `args` is the parent's tensor.
        """
        if func is aten.as_strided.default:  # it counts from the start of the base's memory
            _, size, stride, offset = _torch.by_name(func, args, kwargs).values()
            offset, parent = parent.value.spec.offset if offset is None else offset, parent.base
            args, kwargs = (self._operands.wrap(parent), size, stride, offset), {}
        kernel, (value,) = self._kernels.for_call(func, args, kwargs, self.value_of)
        view = ViewCall(func, args[1:], kwargs, kernel, 0 if returns_list(func) else None)
        taken = self._taken(view, value)
        if view.result is None:
            return Alias(taken[0], parent, view)
        return [Alias(each, parent, view._replace(result=i)) for i, each in enumerate(taken)]

    def write(self, alias: Alias, new: Value) -> None:
        """Write to a view.

        Each parent becomes a copy of itself, in which the view has the value.
        """
        while alias.parent is not None:
            parent, view = self.current(alias.parent), alias.taken_by
            held, wanted = self._placements(view)
            if PARTIAL in held:  # the parent was partial when the view was taken
                held, wanted = summed(held), summed(wanted)
            local = self._own_copy(parent, view, held)
            parts = self._applied(view, local)
            parts[view.result or 0].copy_(self._operands.local(new, wanted))
            spec = self._like(parent.spec, held, new.spec)
            alias, new = (
                alias.parent,
                Value(
                    local,
                    spec,
                    hash((parent.digest, view.kernel.digest, view.result or 0, new.digest)),
                ),
            )
        spec = self._like(alias.value.spec, new.spec.placements, new.spec)
        alias.value = Value(new.local, spec, new.digest)
        alias.writes[0] += 1
        alias.version = alias.writes[0]

    def whole_copy(self, value: Value) -> Tensor:
        whole = self._operands.whole(value)
        return whole.new_empty_strided(whole.shape, whole.stride()).copy_(whole)

    def _taken(self, view: ViewCall, parent: Value) -> list[Value]:
        kernel, operands = view.kernel, self._operands
        if kernel.function is not None:
            local = operands.local(parent, kernel.inputs[0])
        elif view.target is aten.as_strided.default:
            local = self._own_copy(parent, view, self._kernels.whole)
        else:
            local = operands.whole(parent, "" if kernel.has_rule else kernel.name)
        parts = self._applied(view, local)
        if not kernel.specs:
            results = kernel.results if any(kernel.results) else map(Result.of, parts)
            outputs = kernel.outputs or [self._kernels.whole] * len(parts)
            for like, placements in zip(results, outputs, strict=True):
                assert like is not None
                kernel.specs.append(operands.spec(like, local.device, placements, kernel.source))
        digest = hash((kernel.digest, parent.digest))
        if view.target in _SETTING_FLAGS:  # no kernel below would heed these flags
            parts = [each.resolve_conj().resolve_neg() for each in parts]
        return [Value(x, kernel.specs[i], digest + i >> 1) for i, x in enumerate(parts)]  # type: ignore[arg-type]

    def _applied(self, view: ViewCall, local: Tensor) -> list[Tensor]:
        function = view.kernel.function
        parts = function([local]) if function else view.target(local, *view.args, **view.kwargs)
        return [parts] if view.result is None else parts

    def _placements(self, view: ViewCall) -> tuple[Placements, Placements]:
        kernel, whole = view.kernel, self._kernels.whole
        return kernel.inputs[0], kernel.outputs[view.result or 0] if kernel.function else whole

    def _own_copy(self, value: Value, view: ViewCall, placements: Placements) -> Tensor:
        """Return a copy that the view can alias: contiguous, or if whole, as in one process."""
        if view.kernel.function is not None:
            return self._operands.local(value, placements).clone(
                memory_format=torch.contiguous_format
            )
        return self.whole_copy(value)

    def _like(self, old: Spec, placements: Placements, written: Spec) -> Spec:
        like = Result(old.shape, old.stride, old.offset, old.dtype)
        return self._operands.spec(like, old.device, placements, old.source or written.source)


def taken_of(alias: Alias, base: Tensor) -> Tensor:
    """Take the same view of a plain tensor that stands for the alias's base."""
    if alias.parent is None:
        return base
    view: ViewCall = alias.taken_by
    taken = view.target(taken_of(alias.parent, base), *view.args, **view.kwargs)
    return taken if view.result is None else taken[view.result]  # type: ignore[no-any-return]


def may_overlap(alias: Alias) -> bool:
    """Return whether it or a parent shows an element twice. A copy would then miss a write."""
    if alias.parent is None:
        return False
    if alias.taken_by.target in _REPEATING:
        spec, reach = alias.value.spec, 0
        for stride, size in sorted(zip(spec.stride, spec.shape, strict=True)):
            if size > 1 and stride <= reach:
                return True
            reach += stride * (size - 1)
    return may_overlap(alias.parent)
