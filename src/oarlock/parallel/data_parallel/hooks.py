"""Holds back the script's hooks on parameters until their gradients have been averaged.

In one process a hook sees the whole batch's gradient. Given only this rank's, one that clips it
would compute something else, and one that steps an optimizer would part the replicas. Passes that
pile up have no average of their own, so there a hook runs at once, and must commute with averaging.
"""

import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor

from oarlock.parallel._torch import gradient_hooks, is_accumulating
from oarlock.parallel.data_parallel.affine import is_affine
from oarlock.parallel.data_parallel.sync import GradientSync

Hook: TypeAlias = Callable[[Tensor], Any]


class DeferredHooks:
    def __init__(self, sync: GradientSync) -> None:
        self._sync = weakref.ref(sync)
        #: For each parameter with hooks, what its `.grad` was before this backward.
        self._earlier: dict[Tensor, Tensor | None] = {}
        #: Those whose hooks this backward is the first to see.
        self._new: set[Tensor] = set()
        self._has_piled_up = self._holds_gradients = False
        #: A parameter whose hook has changed a local gradient as it would not change the average.
        self.misled: Tensor | None = None
        self._affine: set[tuple[int, int]] = set()

    def note_no_sync(self) -> None:
        """The next average is of several passes, so a hook for each pass's gradient cannot wait."""
        self._has_piled_up = True

    def take_over(self, parameters: Iterable[Tensor]) -> None:
        """At the start of a backward pass."""
        self._earlier, self._new = {}, set()
        self._holds_gradients = not self._has_piled_up
        for parameter in parameters:
            before, after = gradient_hooks(parameter)
            if before and self._wrap(parameter, before, self._on_gradient):
                earlier = parameter.grad if self._holds_gradients else None
                self._earlier[parameter] = None if earlier is None else earlier.detach().clone()
            if len(after) > 1 and self._wrap(parameter, after, self._on_total):
                self._earlier.setdefault(parameter)

    def note_started_at(self, parameter: Tensor) -> None:
        """Backward has bypassed the wrapper, so it is too late for this one's new hooks."""
        if parameter in self._new:
            del self._earlier[parameter]

    def run(self, averaged: Sequence[Tensor]) -> None:
        """On every rank, also one whose own backward did not reach the parameter."""
        earlier, self._earlier, self._has_piled_up = self._earlier, {}, False
        for parameter in filter(earlier.__contains__, reversed(averaged)):
            before, after = map(deferred_in, gradient_hooks(parameter))
            total = parameter.grad
            with torch.no_grad():
                if before and self._holds_gradients and total is not None and not total.is_sparse:
                    _replace_last_term(total, earlier[parameter], before)
                for hook in after:
                    hook(parameter)

    def _wrap(self, parameter: Tensor, table: dict[int, Any], call: Callable[..., Any]) -> bool:
        """Whether any is the script's."""
        if defer(table, partial(call, weakref.ref(parameter))):
            self._new.add(parameter)
        return bool(deferred_in(table))

    def _on_gradient(self, parameter: Callable[[], Tensor], hook: Hook, gradient: Tensor) -> Any:
        if (sync := self._sync()) is None or gradient is None or not is_accumulating():
            return hook(gradient)
        if sync.will_average:
            sync.begin()  # if the wrapper was bypassed, before `.grad` changes
            if self._holds_gradients and not gradient.is_sparse:
                return None
        return self._run_locally(parameter(), hook, partial(through, [hook]), gradient)

    def _on_total(self, _: object, hook: Hook, parameter: Tensor) -> None:
        def rewritten(total: Tensor) -> Tensor | None:
            parameter.grad = total
            hook(parameter)
            return parameter.grad

        if (sync := self._sync()) is not None and sync.will_average:
            return
        if sync is None or parameter.grad is None:
            hook(parameter)
        else:
            parameter.grad = self._run_locally(parameter, hook, rewritten, parameter.grad)

    def _run_locally(self, parameter: Tensor, hook: Hook, apply: Hook, gradient: Tensor) -> Any:
        """The first time that the hook changes a gradient, it is tried on multiples of it."""
        if (key := (id(parameter), id(hook))) in self._affine:
            return apply(gradient)
        given = gradient.detach().clone()
        result = apply(gradient)
        if result is not None and not torch.equal(result.to_dense(), dense := given.to_dense()):
            if not (3 * dense).isfinite().all():  # an overflow, which says nothing of the hook
                return result
            if is_affine(apply, given):
                self._affine.add(key)
            else:
                self.misled = parameter
        return result


def defer(table: dict[int, Any], call: Callable[[Hook, Tensor], Any]) -> bool:
    """Whether any of the script's hooks is new. Each keeps its key, so its handle removes it."""
    # This package marks its own hooks so.
    hooks = {key: x for key, x in table.items() if not hasattr(x, "__torch_unserializable__")}
    for key, hook in hooks.items():
        table[key] = _Deferred(hook.hook if isinstance(hook, _Deferred) else hook, call)
    return not all(isinstance(each, _Deferred) for each in hooks.values())


def deferred_in(table: dict[int, Any]) -> list[Hook]:
    return [each.hook for each in table.values() if isinstance(each, _Deferred)]


class _Deferred:
    def __init__(self, hook: Hook, call: Callable[[Hook, Tensor], Any]) -> None:
        self.hook, self._call = hook, call

    def __call__(self, tensor: Tensor) -> Any:
        return self._call(self.hook, tensor)


def through(hooks: Iterable[Hook], gradient: Tensor) -> Tensor:
    for hook in hooks:
        gradient = gradient if (result := hook(gradient)) is None else result
    return gradient


def _replace_last_term(total: Tensor, earlier: Tensor | None, hooks: Iterable[Hook]) -> None:
    """Passes what this backward has added to `total` through the hooks."""
    added = total if earlier is None else total - earlier
    gradient = through(hooks, added.clone())
    # A hook that only watches may be on one rank alone, and must leave every bit as it is.
    if not torch.equal(gradient, added):
        total.copy_(gradient if earlier is None else gradient + earlier)
