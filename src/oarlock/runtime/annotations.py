"""Annotations are what the user's `shard_tensor`, `shard_layer` and `reshard` ask of a plan."""

import warnings
from collections.abc import Callable, Mapping, Sequence

from torch import Tensor, fx
from torch.distributed.tensor import DTensor

from oarlock.base.errors import ArgumentError
from oarlock.graph.analysis.layers import forward_calls, parameters_read
from oarlock.graph.program import InputRole, Program, meta_of, type_of
from oarlock.planner.lowering.problem import can_be_stored
from oarlock.planner.search.request import AnnotatedMesh
from oarlock.runtime import layouts
from oarlock.spmd.placement import REPLICATED, Placements
from oarlock.spmd.use_def import UseDefGraph
from oarlock.tensor import dtensors
from oarlock.tensor.layout import Layout
from oarlock.tensor.mesh import ProcessMesh


class Annotations:
    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        #: By key, these are the layouts that the model's tensors had before any plan.
        self.layouts = {
            k: dtensors.layout_of(x) for k, x in tensors.items() if isinstance(x, DTensor)
        }

    @property
    def spans_stages(self) -> bool:
        return len({each.mesh for each in self.layouts.values()}) > 1

    def meshes(self, program: Program, size: int) -> list[ProcessMesh]:
        """List them in the order in which forward meets them. Several are a pipeline's stages."""
        met: list[Layout | None] = []
        for node in forward_calls(program):
            met += [meta_of(node).annotation, *map(self.layouts.get, parameters_read(node))]
        meshes = list(dict.fromkeys(each.mesh for each in (*met, *self.layouts.values()) if each))
        ranks = sorted(rank for mesh in meshes for rank in mesh.process_ids)
        if meshes and (
            ranks != list(range(size)) or any(x.shape != meshes[0].shape for x in meshes)
        ):
            raise ArgumentError(
                f"to_static needs all annotations on one mesh of all {size} ranks, or on meshes of "
                f"one shape that divide them into stages, but they are on "
                f"{', '.join(map(repr, meshes))}."
            )
        return meshes

    def placements(self, use_def: UseDefGraph, shape: Sequence[int]) -> dict[str, Placements]:
        """Return them by node. Those on a mesh of another shape give way to a saved plan."""
        found, spans_stages = {}, self.spans_stages
        for key, layout in self.layouts.items():
            node = use_def.program.inputs[key]
            is_on_all_stages = spans_stages and meta_of(node).role is not InputRole.PARAMETER
            if layout.mesh.shape == list(shape) and not is_on_all_stages:
                found[node.name] = storable(layout, type_of(node).shape, key)
        for node in use_def.ops:
            if (asked := meta_of(node).annotation) and asked.mesh.shape == list(shape):
                found[node.name] = layouts.from_layout(asked, type_of(node).shape)
        return found

    def unsharded_axes(self, mesh: ProcessMesh) -> list[int]:
        """List the axes along which the user has sharded no weight."""
        alike = [x.placements for x in self.layouts.values() if x.mesh.shape == mesh.shape]
        return [axis for axis in range(mesh.ndim) if all(x[axis].is_replicate() for x in alike)]

    def on_stages(self, stages: Sequence[ProcessMesh]) -> AnnotatedMesh:
        """Describe the annotations to the planner, given the mesh of each stage."""
        owners = {k: stages.index(x.mesh) for k, x in self.layouts.items() if x.mesh in stages}
        shape, unsharded = tuple(stages[0].shape), self.unsharded_axes(stages[0])
        return AnnotatedMesh(shape, len(stages), unsharded, owners, annotated_stage(stages))


def annotated_stage(stages: Sequence[ProcessMesh]) -> Callable[[fx.Node], int | None]:
    """Return a function that gives the stage to which `reshard` moves a node's value, if any."""
    numbers = {mesh: number for number, mesh in enumerate(stages)}
    return lambda node: numbers.get(asked.mesh) if (asked := meta_of(node).annotation) else None


def storable(layout: Layout, shape: Sequence[int], key: str | None = None) -> Placements:
    """Convert a layout for a plan. If a plan cannot hold it, replicate, and warn about `key`."""
    placements = layouts.from_layout(layout, shape)
    pairs = zip(placements, layout.mesh.shape, layout.placements, strict=True)
    if all(
        n == 1 or (can_be_stored(x, shape, n) and (x is REPLICATED) == y.is_replicate())
        for x, n, y in pairs
    ):
        return placements
    if key:
        warnings.warn(
            f"{key} of shape {list(shape)} is replicated: as {list(layout.placements)} "
            "it would be partial, or leave a rank nothing, or be sharded unevenly twice.",
            stacklevel=1,
        )
    return (REPLICATED,) * len(placements)
