"""Holds back the script's hooks on parameters until their gradients have been averaged.

In one process a hook sees the whole batch's gradient. Given only this rank's, one that clips it
would compute something else, and one that steps an optimizer would part the replicas.
"""

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from oarlock.parallel._torch import backward_reaches_every_leaf, gradient_hooks
from oarlock.parallel.sync import GradientSync


class DeferredHooks:
    def __init__(self, sync: GradientSync) -> None:
        self._sync = weakref.ref(sync)
        #: For each parameter with hooks, what its `.grad` was before this backward.
        self._earlier: dict[Tensor, Tensor | None] = {}
        #: Those whose hooks this backward is the first to see.
        self._new: set[Tensor] = set()
        self._has_piled_up = self._holds_gradients = False

    def note_no_sync(self) -> None:
        """The next average is of several passes, so a hook for each pass's gradient cannot wait."""
        self._has_piled_up = True

    def take_over(self, parameters: Iterable[Tensor]) -> None:
        """At the start of a backward pass that will average."""
        self._earlier, self._new = {}, set()
        self._holds_gradients = backward_reaches_every_leaf() and not self._has_piled_up
        for parameter in parameters:
            before, after = gradient_hooks(parameter)
            if before and self._wrap(parameter, before, self._holds_back_gradient):
                earlier = parameter.grad if self._holds_gradients else None
                self._earlier[parameter] = None if earlier is None else earlier.detach().clone()
            if len(after) > 1 and self._wrap(parameter, after, self._holds_back):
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

    def _wrap(
        self, parameter: Tensor, table: dict[int, Any], holds_back: Callable[[Tensor], bool]
    ) -> bool:
        """Whether any is the script's."""
        if defer(table, holds_back):
            self._new.add(parameter)
        return bool(deferred_in(table))

    def _holds_back(self, _: Tensor) -> bool:
        return (sync := self._sync()) is not None and sync.will_average

    def _holds_back_gradient(self, gradient: Tensor | None) -> bool:
        sync = self._sync()
        if sync is None or not (sync.will_average and backward_reaches_every_leaf()):
            return False
        sync.begin()  # if the wrapper was bypassed, before `.grad` changes
        return self._holds_gradients and gradient is not None and not gradient.is_sparse


def defer(table: dict[int, Any], holds_back: Callable[[Tensor], bool]) -> bool:
    """Whether any of the script's hooks is new. Each keeps its key, so its handle removes it."""
    # This package marks its own hooks so.
    hooks = {key: x for key, x in table.items() if not hasattr(x, "__torch_unserializable__")}
    for key, hook in hooks.items():
        table[key] = _Deferred(hook.hook if isinstance(hook, _Deferred) else hook, holds_back)
    return not all(isinstance(each, _Deferred) for each in hooks.values())


def deferred_in(table: dict[int, Any]) -> list[Callable[[Tensor], Any]]:
    return [each.hook for each in table.values() if isinstance(each, _Deferred)]


class _Deferred:
    def __init__(self, hook: Callable[[Tensor], Any], holds_back: Callable[[Tensor], bool]) -> None:
        self.hook, self._holds_back = hook, holds_back

    def __call__(self, tensor: Tensor) -> Any:
        return None if self._holds_back(tensor) else self.hook(tensor)


def _replace_last_term(
    total: Tensor, earlier: Tensor | None, hooks: Iterable[Callable[[Tensor], Any]]
) -> None:
    """Passes what this backward has added to `total` through the hooks."""
    added = total if earlier is None else total - earlier
    gradient = added.clone()
    for hook in hooks:
        gradient = gradient if (result := hook(gradient)) is None else result
    # A hook that only watches may be on one rank alone, and must leave every bit as it is.
    if not torch.equal(gradient, added):
        total.copy_(gradient if earlier is None else gradient + earlier)
