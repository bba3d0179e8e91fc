"""A `ProgramSharding` holds all the choices that turn one program into each rank's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

from torch import fx

from oarlock.graph.program import TensorType, Value
from oarlock.spmd.placement import REPLICATED, GroupedShard, MeshCoordinate, Placements, Split
from oarlock.spmd.rules.rule import OperatorStrategy


class ParameterSharding(NamedTuple):
    """This says where one of the model's tensors is kept between steps, and where it is updated."""

    stored: Placements
    #: Its gradient is reduced into these placements, and its optimizer's state has them too.
    updated: Placements


@dataclass(frozen=True)
class ProgramSharding:
    """The planner produces one of these, and the partitioner follows it."""

    mesh: tuple[int, ...]
    #: For each axis of the mesh, this holds the strategy of each node, by name.
    axes: Sequence[Mapping[str, OperatorStrategy]]
    #: Small tensors share a collective, in buckets of about this size.
    bucket_bytes: int
    #: If true, memory is tight: backward gathers again an activation that forward has gathered,
    #: no working copy outlives the step, and fewer collectives overlap.
    regather: bool = False
    #: If true, weights are gathered once for all micro-batches, and not for each pass.
    keeps_weights: bool = False

    def of_value(self, value: Value) -> Placements:
        """Return the placements in which a value is computed."""
        return tuple(axis[value[0].name].outputs[value[1]] for axis in self.axes)

    def of_slots(self, node: fx.Node) -> list[Placements]:
        """Return the placements of each of a node's operands, and then of each result."""
        return list(zip(*(axis[node.name].slots for axis in self.axes), strict=True))

    def parameter_sharding(self, node: fx.Node) -> ParameterSharding:
        updated, stored, _ = self.of_slots(node)
        return ParameterSharding(stored, updated)


def row_update(
    type: TensorType, parameter_sharding: ParameterSharding, coordinate: MeshCoordinate
) -> tuple[int, Split] | None:
    """If a rank updates one contiguous run of the rows it stores, return the axis and the split."""
    stored, updated = parameter_sharding
    axes = [axis for axis in range(len(stored)) if stored[axis] != updated[axis]]
    if len(axes) != 1 or stored[axis := axes[0]] is not REPLICATED:
        return None
    split = coordinate.split(type.shape, stored, axis, cast(GroupedShard, updated[axis]))
    return (axis, split) if (split.dim, split.groups) == (0, 1) else None
