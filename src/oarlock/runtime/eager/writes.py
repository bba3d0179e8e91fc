"""This module runs operators that write to an operand. A sharded one gets a new value instead."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from oarlock.base.errors import UnsupportedError
from oarlock.graph import _torch
from oarlock.graph._torch import pytree
from oarlock.graph.capture.draws import StepDraws, is_indexed, overwrite
from oarlock.graph.codegen import call
from oarlock.graph.program import name_of
from oarlock.runtime._torch import heeding_conjugates, restride
from oarlock.runtime.eager.kernels import KernelCache
from oarlock.runtime.eager.operands import Operands
from oarlock.runtime.eager.views import Views, may_overlap, taken_of
from oarlock.runtime.values import Alias, GlobalTensor
from oarlock.tensor.operators.operands import tensors_in, with_tensors

aten = torch.ops.aten


class Writes:
    def __init__(
        self,
        kernels: KernelCache,
        operands: Operands,
        views: Views,
        draws: StepDraws,
        device: torch.device,
        before_write: Callable[[Tensor], None],
    ) -> None:
        """`before_write` is told of each plain tensor that is about to be written to."""
        self._kernels, self._operands, self._views = kernels, operands, views
        self._draws, self._device, self._before_write = draws, device, before_write

    def run(
        self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any], interpreter: Any
    ) -> Any:
        named = _torch.by_name(func, args, kwargs)
        written = [named[name] for name in _torch.signature_of(func).written]
        first, functional = written[0], _torch.out_of_place(func)
        alias = self._operands.alias_of(first) if isinstance(first, Tensor) else None
        if alias is not None and torch.Tag.inplace_view in func.tags:
            return self._change_view(func, functional, alias, args, kwargs)
        functional = None if alias is not None and may_overlap(alias) else functional
        is_draw = is_indexed(functional, named) and not self._draws.is_reseeded
        if (alias is not None or is_draw) and functional is not None and len(written) == 1:
            with interpreter:
                new = call(functional, {x: named[x] for x in _torch.signature_of(functional).names})
                if alias is None:
                    return overwrite(first, new)
                fits = isinstance(new, Tensor) and new.shape == first.shape
                fits = fits and torch.can_cast(new.dtype, first.dtype)
                if fits and new.dtype is not first.dtype:
                    new = aten._to_copy.default(new, dtype=first.dtype)
            if fits:  # or the operator itself will say why not
                self._views.write(alias, self._views.value_of(new))
                return first
        return self._run_whole(func, args, kwargs, pytree.tree_leaves(written))

    def _run_whole(
        self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any], written: Sequence[Any]
    ) -> Any:
        """Run the operator itself on whole operands, and on copies of the sharded targets."""
        operands, given = self._operands, tensors_in((*args, *kwargs.values()))
        kernel, values = self._kernels.for_call(func, args, kwargs, self._views.value_of, ())
        digest = hash((kernel.digest, len(self._draws), *[each.digest for each in values]))
        targets = {id(each): each for each in written if isinstance(each, Tensor)}
        wholes: dict[int, Tensor] = {}
        bases: dict[Alias, Tensor] = {}
        for tensor, value in zip(given, values, strict=True):
            if id(tensor) in wholes:
                continue
            if id(tensor) in targets and (alias := operands.alias_of(tensor)) is not None:
                if alias.base not in bases:
                    bases[alias.base] = self._views.whole_copy(alias.base.value)
                wholes[id(tensor)] = taken_of(alias, bases[alias.base])
                continue
            wholes[id(tensor)] = whole = operands.whole(value)
            if id(tensor) in targets:
                self._before_write(whole)
        args, kwargs = with_tensors(args, kwargs, (wholes[id(each)] for each in given))
        with self._draws.seeding(self._device) if kernel.draws else contextlib.nullcontext():
            made = (heeding_conjugates(func) if kernel.is_complex else func)(*args, **kwargs)
        for key, tensor in targets.items():
            operands.declare_result(new := wholes[key], digest, kernel)
            if new.shape != tensor.shape:
                raise UnsupportedError(f"{name_of(func)} cannot resize a sharded tensor.")
        for base, new in bases.items():
            self._views.write(base, operands.plain_value(new))
        originals = {id(wholes[key]): tensor for key, tensor in targets.items()}
        return pytree.tree_map_only(Tensor, lambda x: originals.get(id(x), x), made)

    def _change_view(
        self, func: Any, functional: Any, alias: Alias, args: Sequence[Any], kwargs: Any
    ) -> Tensor:
        """Turn a tensor into a view of itself, as `unsqueeze_` does."""
        tensor: Tensor = args[0]
        is_view = functional is not None and _torch.signature_of(functional).is_view
        if not (is_view and type(tensor) is GlobalTensor):
            raise UnsupportedError(f"{name_of(func)} cannot change the memory of a sharded tensor.")
        if functional is not aten.detach.default:
            tensor.alias = alias = self._views.take(alias, functional, args, kwargs)
            spec = alias.value.spec
            restride(tensor, spec.shape, spec.stride, spec.offset)
        return tensor
