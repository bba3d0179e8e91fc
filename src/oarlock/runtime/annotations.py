"""What the user's `shard_tensor`, `shard_layer` and `reshard` ask of a plan."""

import warnings
from collections.abc import Callable, Mapping, Sequence

from torch import Tensor, fx
from torch.distributed.tensor import DTensor

from oarlock.base.errors import ArgumentError
from oarlock.graph.analysis.layers import forward_calls, parameters_read
from oarlock.graph.program import InputRole, Program, meta_of, type_of
from oarlock.planner.lowering.problem import can_be_stored
from oarlock.runtime import layouts
from oarlock.spmd.placement import REPLICATED, Placements
from oarlock.spmd.use_def import UseDefGraph
from oarlock.tensor import dtensors
from oarlock.tensor.layout import Layout
from oarlock.tensor.mesh import ProcessMesh


class Annotations:
    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        #: By key, as they were before any plan.
        self.layouts = {
            k: dtensors.layout_of(x) for k, x in tensors.items() if isinstance(x, DTensor)
        }

    def meshes(self, program: Program, size: int) -> list[ProcessMesh]:
        """In the order in which forward meets them. Several are the stages of a pipeline."""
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
                f"one shape that share them out as stages, but they are on "
                f"{', '.join(map(repr, meshes))}."
            )
        return meshes

    def pins(self, use_def: UseDefGraph, shape: Sequence[int]) -> dict[str, Placements]:
        """By node. Those on a mesh of another shape give way to a saved plan."""
        pins, is_staged = {}, len({each.mesh for each in self.layouts.values()}) > 1
        for key, layout in self.layouts.items():
            node = use_def.program.inputs[key]
            is_on_all_stages = is_staged and meta_of(node).role is not InputRole.PARAMETER
            if layout.mesh.shape == list(shape) and not is_on_all_stages:
                pins[node.name] = storable(layout, type_of(node).shape, key)
        for node in use_def.ops:
            if (pin := meta_of(node).annotation) and pin.mesh.shape == list(shape):
                pins[node.name] = layouts.from_layout(pin, type_of(node).shape)
        return pins

    def uncut_axes(self, mesh: ProcessMesh) -> list[int]:
        """Those along which the user has cut no weight."""
        alike = [x.placements for x in self.layouts.values() if x.mesh.shape == mesh.shape]
        return [axis for axis in range(mesh.ndim) if all(x[axis].is_replicate() for x in alike)]


def pinned_stage(stages: Sequence[ProcessMesh]) -> Callable[[fx.Node], int | None]:
    numbers = {mesh: number for number, mesh in enumerate(stages)}
    return lambda node: numbers.get(pin.mesh) if (pin := meta_of(node).annotation) else None


def storable(layout: Layout, shape: Sequence[int], key: str | None = None) -> Placements:
    """The layout as a plan has it, if a plan can; and otherwise whole, with a warning for `key`."""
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
            "it would be partial, or leave a rank nothing, or be cut unevenly twice.",
            stacklevel=1,
        )
    return (REPLICATED,) * len(placements)
