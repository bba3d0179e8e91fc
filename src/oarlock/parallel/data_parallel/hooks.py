"""The script's hooks on parameters are deferred until the gradients have been averaged.

In one process a hook sees the whole batch's gradient. Given only this rank's, a hook that clips
would compute something else, and one that steps an optimizer would make the replicas diverge.
Passes under `no_sync` have no average of their own, so there a hook runs at once, and must commute
with averaging.
"""

import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor

from oarlock.parallel._torch import gradient_hooks, is_accumulating, replace_gradient_hooks
from oarlock.parallel.data_parallel.affine import is_affine
from oarlock.parallel.sync import GradientSync

Hook: TypeAlias = Callable[[Tensor], Any]
#: A handler takes the parameter's id, one of the script's hooks, and that hook's argument.
_Handler: TypeAlias = Callable[[int, Hook, Tensor], Any]


class DeferredHooks:
    """This class runs the hooks on the parameters of one `Reducer`."""

    def __init__(self, sync: GradientSync) -> None:
        self._sync = weakref.ref(sync)
        self._parameters: dict[int, Tensor] = {}
        #: For each parameter with hooks, this is what its `.grad` was before this backward.
        self._earlier: dict[Tensor, Tensor | None] = {}
        self._is_accumulated = self._holds_gradients = False
        #: This is a parameter whose local gradient a hook has changed in a nonlinear way.
        self.nonlinear: Tensor | None = None
        self._affine: set[tuple[int, int]] = set()

    def note_no_sync(self) -> None:
        """The next average is of several passes, so a hook for each pass's gradient cannot wait."""
        self._is_accumulated = True

    def intercept(self, parameter: Tensor) -> None:
        self._parameters[id(parameter)] = parameter
        intercept_hooks(parameter, self._on_gradient, self._on_total)

    def start_pass(self, parameters: Iterable[Tensor]) -> None:
        self._earlier, self._holds_gradients = {}, not self._is_accumulated
        for parameter in parameters:
            before, after = gradient_hooks(parameter)
            if before and deferred_in(before):
                self._note_earlier(parameter)
            elif len(after) > 1 and deferred_in(after):
                self._earlier[parameter] = None

    def run(self, averaged: Sequence[Tensor]) -> None:
        """Run the deferred hooks on every rank, even if its own backward missed the parameter."""
        earlier, self._earlier, self._is_accumulated = self._earlier, {}, False
        for parameter in filter(earlier.__contains__, reversed(averaged)):
            before, after = map(deferred_in, gradient_hooks(parameter))
            total = parameter.grad
            with torch.no_grad():
                if before and self._holds_gradients and total is not None and not total.is_sparse:
                    _replace_last_term(total, earlier[parameter], before)
                for hook in after:
                    hook(parameter)

    def _note_earlier(self, parameter: Tensor) -> None:
        earlier = parameter.grad if self._holds_gradients else None
        self._earlier[parameter] = None if earlier is None else earlier.detach().clone()

    def _on_gradient(self, parameter_id: int, hook: Hook, gradient: Tensor) -> Any:
        parameter = self._parameters[parameter_id]
        if (sync := self._sync()) is None or gradient is None or not is_accumulating():
            return hook(gradient)
        if sync.will_average:
            sync.begin()  # If the wrapper was bypassed, this must come before `.grad` changes.
            if parameter not in self._earlier:  # The hook was registered during this pass.
                self._note_earlier(parameter)
            if self._holds_gradients and not gradient.is_sparse:
                return None
        return self._run_locally(parameter, hook, partial(through, [hook]), gradient)

    def _on_total(self, _: object, hook: Hook, parameter: Tensor) -> None:
        def rewritten(total: Tensor) -> Tensor | None:
            parameter.grad = total
            hook(parameter)
            return parameter.grad

        if (sync := self._sync()) is not None and sync.will_average:
            self._earlier.setdefault(parameter)
            return
        if sync is None or parameter.grad is None:
            hook(parameter)
        else:
            parameter.grad = self._run_locally(parameter, hook, rewritten, parameter.grad)

    def _run_locally(self, parameter: Tensor, hook: Hook, apply: Hook, gradient: Tensor) -> Any:
        """Run the hook now. The first time that it changes a gradient, test that it is affine."""
        if (key := (id(parameter), id(hook))) in self._affine:
            return apply(gradient)
        given = gradient.detach().clone()
        result = apply(gradient)
        if result is not None and not torch.equal(result.to_dense(), dense := given.to_dense()):
            if not (3 * dense).isfinite().all():  # An overflow says nothing about the hook.
                return result
            if is_affine(apply, given):
                self._affine.add(key)
            else:
                self.nonlinear = parameter
        return result


def intercept_hooks(parameter: Tensor, before: _Handler, after: _Handler) -> None:
    """Route the script's hooks on the parameter, present and future, through two handlers.

    `before` gets those from `register_hook`, and `after` those that run after accumulation. Both
    are methods, and the hooks run as usual again once their object has died.
    """
    tables = []
    for old, handler in zip(gradient_hooks(parameter), (before, after), strict=True):
        table = old if isinstance(old, _HookTable) else _HookTable(old)
        table.parameter_id, table.handler = id(parameter), weakref.WeakMethod(handler)
        tables.append(table)
    replace_gradient_hooks(parameter, tables)


def deferred_in(table: dict[int, Any]) -> list[Hook]:
    """Return the script's hooks."""
    return [each.hook for each in table.values() if isinstance(each, _DeferredHook)]


class _HookTable(OrderedDict[int, Any]):
    """This table wraps a hook as it is registered. Backward may reach it before any of our code."""

    #: A weak reference to the parameter would make `swap_tensors` refuse it.
    parameter_id: int
    handler: Callable[[], _Handler | None]

    def __init__(self, earlier: Mapping[int, Hook] = {}) -> None:
        super().__init__()
        for key, hook in earlier.items():
            self[key] = hook if _is_ours(hook) else partial(_call_unless_removed, earlier, key)

    def __setitem__(self, key: int, hook: Any) -> None:
        super().__setitem__(key, hook if _is_ours(hook) else _DeferredHook(hook, self))


class _DeferredHook:
    def __init__(self, hook: Hook, table: _HookTable) -> None:
        self.hook, self._table = hook, weakref.proxy(table)

    def __call__(self, tensor: Tensor) -> Any:
        if (handler := self._table.handler()) is None:
            return self.hook(tensor)
        return handler(self._table.parameter_id, self.hook, tensor)


def _is_ours(hook: Hook) -> bool:
    return hasattr(hook, "__torch_unserializable__")


def _call_unless_removed(table: Mapping[int, Hook], key: int, tensor: Tensor) -> Any:
    """The handle of a hook from before the wrapping removes it from the table of that time."""
    return table[key](tensor) if key in table else None


def through(hooks: Iterable[Hook], gradient: Tensor) -> Tensor:
    for hook in hooks:
        gradient = gradient if (result := hook(gradient)) is None else result
    return gradient


def _replace_last_term(total: Tensor, earlier: Tensor | None, hooks: Iterable[Hook]) -> None:
    """Pass what this backward has added to `total` through the hooks."""
    added = total if earlier is None else total - earlier
    gradient = through(hooks, added.clone())
    # A hook that only watches may be on one rank alone, and must leave every bit as it is.
    if not torch.equal(gradient, added):
        total.copy_(gradient if earlier is None else gradient + earlier)
