"""A write in place shows through views, as in PyTorch, although a program's values never change.

The tensor that owns the memory gets a new value, and its views are taken again when next read.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor

from oarlock.base.errors import ArgumentError
from oarlock.compat.graph import shapes
from oarlock.compat.graph.appending import constant, kernel
from oarlock.compat.graph.building import building_in, current_block
from oarlock.compat.graph.metadata import StaticMeta
from oarlock.compat.graph.record import record
from oarlock.compat.graph.state import type_of
from oarlock.compat.graph.tracer import TRACER, marking
from oarlock.compat.graph.variable import Variable

_DETACHING: list[Any] = [Tensor.detach, torch.detach, Tensor.data.__get__]  # type: ignore[attr-defined]


class _Sharing(Enum):
    NOTHING = auto()
    #: The call returns its operand, as `to` may.
    ITSELF = auto()
    VIEW = auto()
    #: The view's elements repeat, or are of another type.
    UNWRITABLE = auto()


@dataclass(eq=False)
class Derivation:
    """A derivation records how PyTorch made one variable from another.

    Only a write needs to find out whether it is a view.
    """

    base: Variable
    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    #: This is its position, if the call has several results.
    index: int | None
    meta: StaticMeta = field(default_factory=lambda: TRACER.meta)

    def applied_to(self, base: Variable) -> Variable:
        results = record(self.function, (base, *self.args), self.kwargs)
        return results if self.index is None else results[self.index]  # type: ignore[no-any-return]

    @functools.cached_property
    def sharing(self) -> _Sharing:
        """Return what it shares with its base.

        For `reshape` and `contiguous`, that depends on the strides of earlier views.
        """
        sharing = _tried([self])
        if sharing and sharing is not _Sharing.NOTHING and (earlier := _path_to(self.base)):
            return _tried([*earlier, self]) or sharing
        return sharing or _Sharing.NOTHING


def note_derivation(results: Any, function: Any, args: Sequence[Any], kwargs: Any) -> None:
    listed = enumerate(results) if isinstance(results, list | tuple) else [(None, results)]
    for index, each in listed:
        if isinstance(each, Variable):
            each.derivation = Derivation(args[0], function, args[1:], kwargs, index)
            args[0].derived.append(each)


def shares_memory(variable: Variable) -> bool:
    return bool(_path_to(variable)) or any(True for _ in _views_of(variable))


def write(target: Variable, fresh: Variable) -> None:
    """Give `target` the values in `fresh`, as a write in place would, and update its base and
    views.
    """
    block, path = current_block(), _path_to(target)
    owner = path[0].base if path else target
    others = [x for x in _views_of(owner) if x is not target and block.find(x.name) is x]
    if any(each.block is not block for each in (*others, *[target] * bool(path))):
        raise ArgumentError(
            f"A branch or a loop cannot write into {target.name}, which shares its memory with a "
            "view from outside. Return the new value instead."
        )
    if any(each.sharing is _Sharing.UNWRITABLE for each in path):
        raise ArgumentError(f"{target.name} is expanded or reinterpreted. Write into its clone().")
    if path and block.read(owner.name).target is constant:
        raise ArgumentError(
            f"{target.name} is a view of a plain tensor, which a program cannot write into. Make "
            "that one with a variable's new_zeros, or with layers.zeros."
        )
    is_unseen = not torch.is_grad_enabled() or any(x.function in _DETACHING for x in path)
    with torch.enable_grad():
        whole = _written_into(owner, path, fresh) if path else fresh
        if is_unseen and not owner.persistable:
            whole = record(with_values, (owner, whole), {}, type_of(owner))
    block.renew(owner, whole)
    if path and not is_unseen:
        block.renew(target, fresh)
    for each in (*others, *[target] * (is_unseen and bool(path))):
        block.outdated[each.name] = functools.partial(_take_again, each)


@kernel
def positions_in(x: Tensor) -> Tensor:
    return torch.arange(x.numel(), device=x.device).view(x.shape)


@kernel
def write_at(x: Tensor, positions: Tensor, values: Tensor) -> Tensor:
    return x.reshape(-1).index_put((positions.reshape(-1),), values.reshape(-1)).view(x.shape)


@kernel
def with_values(x: Tensor, values: Tensor) -> Tensor:
    """After a write that autograd has not seen, the gradient still goes to `x`."""
    (x := x.clone()).detach().copy_(values.detach())
    return x


def _written_into(owner: Variable, path: Sequence[Derivation], values: Variable) -> Variable:
    positions = record(positions_in, (owner,), {})
    for each in path:
        positions = each.applied_to(positions) if each.sharing is _Sharing.VIEW else positions
    return record(write_at, (owner, positions, values), {}, type_of(owner))  # type: ignore[no-any-return]


def _take_again(view: Variable) -> None:
    derivation = view.derivation
    with building_in(view.block), marking(**derivation.meta._asdict()):
        with torch.set_grad_enabled(not view.stop_gradient):
            fresh = derivation.applied_to(derivation.base)
        view.block.overwrite(view.name, fresh)


def _path_to(variable: Variable) -> list[Derivation]:
    """Return the derivations that lead to the variable from the owner of its memory."""
    derivation = variable.derivation
    if derivation is None or derivation.sharing is _Sharing.NOTHING:
        return []
    return [*_path_to(derivation.base), derivation]


def _views_of(variable: Variable) -> Iterator[Variable]:
    for each in variable.derived:
        if each.derivation and each.derivation.sharing is not _Sharing.NOTHING:
            yield each
            yield from _views_of(each)


def _tried(path: Sequence[Derivation]) -> _Sharing | None:
    """Return what the last call shares with its operand, or None if no dummy tensor suits all
    calls.
    """

    def sharing(result: Any, operands: Sequence[Any]) -> _Sharing:
        for each, (args, kwargs) in zip(path, operands, strict=True):
            base, result = result, each.function(result, *args, **kwargs)
            result = result if each.index is None else result[each.index]
        if result is base:
            return _Sharing.ITSELF
        if result.untyped_storage() is not base.untyped_storage():
            return _Sharing.NOTHING
        axes = zip(result.shape, result.stride(), strict=True)
        repeats = any(size > 1 and not stride for size, stride in axes)
        return _Sharing.UNWRITABLE if repeats or result.dtype != base.dtype else _Sharing.VIEW

    operands = [(each.args, each.kwargs) for each in path]
    try:
        return shapes.trial_results(sharing, (path[0].base, operands), {})[0]  # type: ignore[no-any-return]
    except (IndexError, RuntimeError):
        return None
