"""For a test, a module whose own Python has looked at `training` is recorded again, in eval mode.

What its call returned or wrote has gone through a `passed_on` node, which then gets the new value.
"""

import contextlib
import itertools
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any

import torch
from torch import Tensor, fx, nn

from oarlock.compat.graph.appending import kernel, own
from oarlock.compat.graph.block import Block
from oarlock.compat.graph.building import building_in, current_block
from oarlock.compat.graph.cloning import call_begins, for_test_arguments, no_test_clone
from oarlock.compat.graph.metadata import Phase, static_meta, update_static_meta
from oarlock.compat.graph.record import record
from oarlock.compat.graph.state import TENSOR_NAMES, adopted, type_of, with_lod_of
from oarlock.compat.graph.subgraphs import needed_for
from oarlock.compat.graph.tracer import TRACER, marking
from oarlock.compat.graph.variable import Variable
from oarlock.graph._torch import pytree
from oarlock.graph.program import result_types, update_meta

#: The layers of these packages only pass `training` to a function, whose argument the clone
#: switches.
_PLAIN_PACKAGES = re.compile(r"oarlock\.|torch\.(?!nn\.utils\.|ao\.)")


@kernel
def passed_on(x: Tensor) -> Tensor:
    return x


class ModuleCall:
    def __init__(
        self, module: nn.Module, recording: Callable[[], AbstractContextManager[None]]
    ) -> None:
        self.module, self._recording, self._reads_training = module, recording, False
        self._block, self._meta, self._has_gradients = (
            current_block(),
            TRACER.meta,
            torch.is_grad_enabled(),
        )
        self._earlier = dict(self._block.values), set(self._block.variables)
        self._last = next(reversed(self._block.body.graph.nodes), None)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        def note(frame: FrameType, event: str, _: Any) -> None:
            if event == "call" and "training" in frame.f_code.co_names:
                package = frame.f_globals.get("__name__", "")
                self._reads_training |= not _PLAIN_PACKAGES.match(package)

        trains = any(each.training for each in self.module.modules())
        if not trains or sys.getprofile():  # another's cannot be put back, so assume the worst
            self._reads_training = trains
            yield
            return
        sys.setprofile(note)
        try:
            yield
        finally:
            sys.setprofile(None)

    def finished(self, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> Any:
        """Mark the call's results and writes, and return what its caller is to get."""
        if not self._reads_training:
            return result
        block, graph = self._block, self._block.body.graph
        self._arguments, self._written = (args, kwargs), _written_since(block, *self._earlier)
        self._attributes = {each: dict(vars(each)) for each in self.module.modules()}
        with graph.inserting_before(self._last.next if self._last else None):
            block.add(call_begins, (self,), {})
        with marking(module_call=self), torch.enable_grad():
            result = pytree.tree_map_only((Variable, Tensor), _passed, result)
            for name in self._written:
                block.overwrite(name, _passed(block.find(name)))
        return result

    def switch(self, block: Block, mark: fx.Node) -> None:
        """Record the call again in eval mode, in a copy of its block."""
        graph, latest = block.body.graph, block.values
        if not (ends := [x for x in graph.nodes if static_meta(x).module_call is self]):
            return
        trained = [x for x in graph.nodes if mark < x < ends[0] and x.op != "placeholder"]
        before = {
            static_meta(x).name: x
            for x in itertools.takewhile(lambda x: x is not ends[0], graph.nodes)
            if static_meta(x).name and (x < mark or static_meta(x).name not in self._written)
        }
        block.values, inputs = block.body.inputs | before, set(block.body.inputs)
        earlier, known = (dict(block.values), set(block.variables)), set(graph.nodes)
        parameters = len(_made_by_layers(block))
        with graph.inserting_before(ends[0]), building_in(block), marking(**self._meta._asdict()):
            results = self._results_in_eval_mode()
            values = [block.read(name) for name in (*results, *self._written)]
        if len(values) != len(ends):
            self.refuse("returns another number of variables in eval mode")
        if set(_written_since(block, *earlier)) - set(self._written):
            self.refuse("writes in eval mode into a variable that it leaves alone in training")
        if len(_made_by_layers(block)) > parameters or (
            block.parent and set(block.body.inputs) - inputs
        ):
            self.refuse("would need other parameters if it ran again")
        for end, value in zip(ends, values, strict=True):
            end.args = (value,)
            update_meta(end, type=result_types(value)[0])
            block.find(static_meta(end).name).tensor_type = result_types(value)[0]  # type: ignore[union-attr]
        for each in block.body.inputs.values():
            if each > mark:
                mark.prepend(each)
        block.values |= latest
        tested = [x for x in graph.nodes if x not in known]
        differs = _outline(trained) != _outline(tested)
        for each in set(trained).difference(needed_for(values, graph.nodes)):
            phase = Phase.BACKWARD if differs else static_meta(each).phase
            update_static_meta(each, effect=False, phase=phase)

    def refuse(self, why: str) -> None:
        raise no_test_clone(type(self.module).__name__, why)

    def _results_in_eval_mode(self) -> list[str]:
        now = {each: dict(vars(each)) for each in self._attributes}
        _set_attributes({k: x | {"training": False} for k, x in self._attributes.items()})
        try:
            with self._recording(), torch.set_grad_enabled(self._has_gradients):
                result = self.module.forward(*self._arguments[0], **self._arguments[1])
        finally:
            _set_attributes(now)
        leaves = (x for x in pytree.tree_leaves(result) if isinstance(x, Variable | Tensor))
        return [own(adopted(each)).name for each in leaves]


def _passed(x: Any) -> Any:
    x = adopted(x)
    return with_lod_of(x, record(passed_on, (x,), {}, type_of(x)))


def _written_since(block: Block, values: Mapping[str, fx.Node], declared: set[str]) -> list[str]:
    """Return the names of the variables that the call has written, and that outlive it."""
    changed = (
        k for k, x in block.values.items() if x is not values.get(k) and x.op != "placeholder"
    )
    outer = set(block.written())
    return [name for name in changed if name in declared or name in outer]


def _made_by_layers(block: Block) -> list[Any]:
    known = set(TENSOR_NAMES.values())
    return [each for each in block.program.all_parameters() if each.name not in known]


def _outline(nodes: Sequence[fx.Node]) -> list[str]:
    calls: Any = ((x.target, x.args, for_test_arguments(x, x.kwargs)) for x in nodes if _counts(x))
    return [repr(fx.map_arg(each, lambda _: "x")) for each in calls]


def _counts(node: fx.Node) -> bool:
    meta = static_meta(node)
    return bool(meta.op) and not meta.name.endswith(".num_batches_tracked")


def _set_attributes(attributes: Mapping[nn.Module, Mapping[str, Any]]) -> None:
    for module, each in attributes.items():
        vars(module).clear()
        vars(module).update(each)
