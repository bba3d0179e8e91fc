"""While a profiler runs, hooks give an eager step the ranges that a captured one has."""

import bisect
import contextlib
from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from oarlock.base._torch import is_profiling, tensors_in
from oarlock.base.profiling import NestedRanges, module_ranges, profiled
from oarlock.graph._torch import autograd_clock, running_autograd_node
from oarlock.parallel.autograd_graph import nodes_behind


@contextlib.contextmanager
def profiled_forward(model: nn.Module, around_backward: tuple[str, ...] = ()) -> Iterator[None]:
    """Give each module that runs in this block a range, and its part of backward too.

    A caller that will not run backward itself can name ranges to put around each of those parts.
    """
    if not is_profiling():
        yield
        return
    follower = _ModuleFollower(model, around_backward)
    # Unlike a module's own hooks, global ones do not show in the model.
    with (
        profiled("forward"),
        register_module_forward_pre_hook(follower.enter),
        register_module_forward_hook(follower.leave, always_call=True),
    ):
        yield


class _ModuleFollower:
    def __init__(self, model: nn.Module, around_backward: tuple[str, ...]) -> None:
        self._names = {id(each): name for name, each in model.named_modules()}
        self._running: list[str] = []
        self._ranges, self._around_backward = NestedRanges(), around_backward
        #: From each of these numbers of autograd's nodes on, they were made by that module.
        self._clocks, self._makers = [0], [""]

    def enter(self, module: nn.Module, _: Any) -> None:
        if id(module) in self._names:
            self._running.append(self._names[id(module)])
            self._follow()

    def leave(self, module: nn.Module, _: Any, outputs: Any) -> None:
        if id(module) in self._names and self._running:
            self._running.pop()
            self._follow()
            for node in () if self._running else nodes_behind(tensors_in(outputs)):
                # The profiler has a range for each node, and ours must lie within that.
                node.register_prehook(self._begin_backward)
                node.register_hook(lambda *_: self._ranges.move_to(()))

    def _follow(self) -> None:
        self._clocks.append(autograd_clock())
        self._makers.append(module := self._running[-1] if self._running else "")
        self._ranges.move_to(module_ranges("forward", module))

    def _begin_backward(self, _: Any) -> None:
        module = self._makers[bisect.bisect(self._clocks, running_autograd_node() or 0) - 1]
        self._ranges.move_to(self._around_backward + module_ranges("backward", module))
