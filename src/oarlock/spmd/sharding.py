"""`ProgramSharding`: all the choices that turn one program into each rank's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

from torch import fx

from oarlock.graph.program import TensorType, Value
from oarlock.spmd.placement import REPLICATED, GroupedShard, MeshCoordinate, Placements, Split
from oarlock.spmd.rules.rule import OperatorStrategy


class ParameterSharding(NamedTuple):
    """Where a tensor of the model's lives between steps."""

    stored: Placements
    #: Where its gradient goes, and its optimizer's state lies.
    updated: Placements


@dataclass(frozen=True)
class ProgramSharding:
    mesh: tuple[int, ...]
    #: For each axis, the option of each node, by name.
    axes: Sequence[Mapping[str, OperatorStrategy]]
    #: Small tensors travel together, in buckets of about this size.
    bucket_bytes: int
    #: Whether activations that were gathered in forward are gathered again in backward, not kept.
    regather: bool = False
    #: Whether weights are gathered once for all micro-batches, and not for each pass.
    keeps_weights: bool = False

    def of_value(self, value: Value) -> Placements:
        return tuple(axis[value[0].name].outputs[value[1]] for axis in self.axes)

    def of_slots(self, node: fx.Node) -> list[Placements]:
        return list(zip(*(axis[node.name].slots for axis in self.axes), strict=True))

    def parameter_sharding(self, node: fx.Node) -> ParameterSharding:
        updated, stored, _ = self.of_slots(node)
        return ParameterSharding(stored, updated)


def row_update(
    type: TensorType, parameter_sharding: ParameterSharding, coordinate: MeshCoordinate
) -> tuple[int, Split] | None:
    """The axis and the split, if a rank updates just one run of the rows that it stores."""
    stored, updated = parameter_sharding
    axes = [axis for axis in range(len(stored)) if stored[axis] != updated[axis]]
    if len(axes) != 1 or stored[axis := axes[0]] is not REPLICATED:
        return None
    split = coordinate.split(type.shape, stored, axis, cast(GroupedShard, updated[axis]))
    return (axis, split) if (split.dim, split.groups) == (0, 1) else None
