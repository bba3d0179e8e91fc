"""Costs are attributed to layers, so that one partitioned program serves any split into stages."""

import functools
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import fx

from oarlock.cluster.routes import Matrix
from oarlock.graph.analysis.layers import forward_calls, parameters_read
from oarlock.graph.program import Value, meta_of, type_of
from oarlock.graph.sizes import is_symbolic
from oarlock.planner.lowering.lower import LoweredStep


class Attribution:
    """It tells to which captured layer each call, value and parameter of a lowered step belongs."""

    def __init__(self, step: LoweredStep, chunks: int) -> None:
        self.step, self.layers = step, step.workload.layers_for(chunks)
        #: For each of the model's layers, this is the index of the captured one that represents it.
        self.representatives = [index for _, index in step.workload.all_layers(self.layers)]
        types = [type_of(each) for each in step.problem.use_def.inputs]
        #: Arrays of sizes have this dtype, which keeps symbols if the step has any.
        self.dtype = object if is_symbolic([types, step.config.micro_batches]) else float
        #: For each parameter that forward reads, these layers read it, in order.
        self.readers: dict[str, list[int]] = defaultdict(list)
        for node in forward_calls(step.workload.program):
            for key in parameters_read(node):
                if (layer := self.layers.index_of(node)) not in self.readers[key]:
                    self.readers[key].append(layer)

    def of_parameter(self, key: str) -> int:
        """A parameter belongs to the layer that reads it first."""
        return self.readers.get(key, [0])[0]

    def of_value(self, value: Value) -> int:
        """Return the layer of a value of the program before partitioning."""
        node = value[0]
        if node.op == "placeholder":
            return self.of_parameter(meta_of(node).key)
        return self.layers.index_of(node)

    @functools.cached_property
    def of_calls(self) -> dict[fx.Node, int]:
        """Give the layer of each partitioned call. A reshard goes to the layer that needs it."""
        found, layer = {}, 0
        for node in reversed([*self.step.program.calls()]):
            origin = meta_of(node).origin
            found[node] = layer = self.layers.index_of(origin) if origin else layer
        return found

    def array(self, by_layer: Mapping[int, Any]) -> Matrix:
        """Spread the captured layers' figures over all of the model's."""
        return np.array([by_layer.get(each, 0) for each in self.representatives], self.dtype)
