"""This module splits a program's run for one batch into three parts, so that runs can overlap."""

import itertools
import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from oarlock.compat.executor.inputs import Feeds, Inputs, state_in, state_names
from oarlock.compat.executor.rewrites import lookups_of_feeds, rewritten
from oarlock.compat.executor.selection import Selection
from oarlock.compat.executor.trainers.progress import ProgressReporter
from oarlock.compat.graph.metadata import Phase, static_meta
from oarlock.compat.graph.program import ROWS, SCOPE, store
from oarlock.compat.graph.scope import Scope
from oarlock.compat.graph.subgraphs import function_of, key_of, reached_from, subgraph
from oarlock.compat.layers.tables import sparse_lookup
from oarlock.data.batches import Batch
from oarlock.graph.program import meta_of
from oarlock.sparse.rows import CPU


class BatchStep:
    """A step runs the lookups on the CPU if they are split off, then forward and backward, then the
    updates.

    Only the last part holds a lock. So a gradient may be stale, but no update or count is lost.
    """

    def __init__(
        self,
        selection: Selection,
        scope: Scope,
        device: torch.device,
        progress: ProgressReporter,
        splits_lookups: bool = False,
    ) -> None:
        self._scope, self._device, self._progress = scope, device, progress
        self._feeds, self._names = Feeds(selection), state_names(selection)
        self._assigned = [each for each in self._names if each in selection.updates]
        self._is_checked, self._update_lock = False, threading.Lock()
        late = _serialized(selection)
        lookups = (x for x in lookups_of_feeds(selection.nodes) if x.target is sparse_lookup)
        front = selection.head_for(x for x in lookups if splits_lookups and x not in late)
        middle = [x for x in selection.without([*front, *late]) if x.op != "placeholder"]
        self._front = _Subgraph(selection, front, selection.without(front))
        self._middle = _Subgraph(selection, middle, late)
        tail = subgraph(
            (x for x in selection.nodes if x in late), selection.results, selection.updates
        )
        self._tail = function_of(tail)
        state_in(scope, self._names, device)  # it is moved once, and not by threads that race

    def __call__(self, batch: Batch) -> None:
        self.finish(self.begin(batch))

    def begin(self, batch: Batch) -> Inputs:
        if not self._is_checked:
            self._is_checked = bool(self._feeds.inputs(batch, CPU))
        state = state_in(self._scope, self._names, self._device) | {SCOPE: self._scope}
        inputs = self._feeds.of_batch(batch, self._device) | state
        if self._front.keys:
            on_cpu = inputs if self._device == CPU else self._feeds.of_batch(batch, CPU) | state
            inputs |= {k: _moved(x, self._device) for k, x in self._front(on_cpu).items()}
        return inputs

    def finish(self, inputs: Inputs) -> None:
        inputs |= self._middle(inputs)
        with self._update_lock:
            inputs |= state_in(self._scope, self._assigned, self._device)
            results, updates = self._tail(inputs)
            for name, value in updates.items():
                store(self._scope, name, value.detach())
            self._progress.note(inputs[ROWS], results)


class _Subgraph:
    def __init__(self, selection: Selection, nodes: Sequence[fx.Node], later: Any) -> None:
        carried = selection.carried(nodes, later)
        self.keys = [*map(key_of, carried)]
        self._function = function_of(rewritten(subgraph(nodes, carried, {})))

    def __call__(self, inputs: Inputs) -> Inputs:
        return dict(zip(self.keys, self._function(inputs)[0], strict=True))


def _serialized(selection: Selection) -> set[fx.Node]:
    """Return the nodes that must hold the lock: all from the first update on, and whatever depends
    on an assigned variable.
    """
    nodes = selection.nodes
    assigned = (x for x in nodes if x.op == "placeholder" and meta_of(x).key in selection.updates)
    calls = (each for each in nodes if each.op != "placeholder")
    after = itertools.dropwhile(lambda each: static_meta(each).phase is not Phase.OPTIMIZE, calls)
    return reached_from([*assigned, *after], nodes)


def _moved(value: Any, device: torch.device) -> Any:
    return value.to(device) if isinstance(value, Tensor) else value
