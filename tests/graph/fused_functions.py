"""These helpers capture a function of tensors, and run it with and without fused kernels."""

import torch

from oarlock.graph.capture.step import LOSS_WEIGHT, batch_key, capture
from oarlock.graph.codegen import to_function
from oarlock.graph.fusion.build import build_launchers
from oarlock.graph.fusion.region import fused, regions_in
from oarlock.graph.fusion.selection import Fusion
from oarlock.graph.program import TensorType
from oarlock.spmd.passes.fusion import fuse_operators


def program_for(function, tensors, trains=False):
    """With `trains`, the last tensor weights the result, and the other floats get gradients."""
    module = torch.nn.ParameterList(
        torch.nn.Parameter(x.contiguous(), x.is_floating_point()) for x in tensors[:-1] * trains
    )

    def step(batch, _):
        if not trains:
            return None, function(*batch)
        return ((result := function(*module)) * batch[-1]).sum(), result

    state = dict(module.named_parameters())
    trained = [key for key, each in state.items() if each.requires_grad]
    types = [*map(TensorType.of, tensors)]
    return capture(step, [module], state, trained, types, torch.device("cpu")).program


class FusedFunction:
    def __init__(self, function, *tensors, trains=False):
        self.tensors, self.plain = tensors, program_for(function, tensors, trains)
        self.fused = self.plain.copy()
        fuse_operators(self.fused, Fusion.ALL)

    def regions(self):
        return " ".join(str(x.kwargs["region"]) for x in self.fused.calls() if x.target is fused)

    def expected(self, *tensors):
        return self._run(to_function(self.plain), tensors or self.tensors)

    def computed(self, *tensors):
        """Every region must run as a kernel."""

        def launch(region, tensors, numbers):
            results = region.launcher(tensors, numbers)
            assert results
            return results

        return self._run(to_function(self.fused, {fused: launch}), tensors or self.tensors)

    def computed_somehow(self, *tensors):
        return self._run(to_function(self.fused), tensors or self.tensors)

    @staticmethod
    def _run(function, tensors):
        inputs = {key(index): x for index, x in enumerate(tensors) for key in (str, batch_key)}
        results, gradients, _ = function(inputs | {LOSS_WEIGHT: torch.ones(())})
        return [*results, *gradients.values()]


def built(*functions):
    """One call of the compiler serves them all."""
    regions = [region for each in functions for region in regions_in(each.fused)]
    for region, launcher in zip(regions, build_launchers(regions, "cpu"), strict=True):
        region.launcher = launcher
    return functions
