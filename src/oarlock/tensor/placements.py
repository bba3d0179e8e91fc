"""A placement says how a tensor is distributed along one axis of a mesh.

Ours are PyTorch's placements with Paddle's methods added: the two compare equal, and either is
accepted everywhere.
"""

from collections.abc import Sequence
from enum import Enum
from typing import Any

from torch.distributed.tensor import placement_types as native

from oarlock.base.errors import ArgumentError, ArgumentTypeError
from oarlock.tensor.mesh import ProcessMesh, axis_of, checked_mesh

#: This is the base of all placements, ours and PyTorch's.
Placement = native.Placement


class ReduceType(Enum):
    """A reduce type says how the ranks' tensors combine into the value of a `Partial` one."""

    kRedSum = 0  # noqa: N815
    kRedMax = 1  # noqa: N815
    kRedMin = 2  # noqa: N815
    kRedProd = 3  # noqa: N815
    kRedAvg = 4  # noqa: N815
    kRedAny = 5  # noqa: N815
    kRedAll = 6  # noqa: N815


# On bools, any is a maximum and all a minimum.
_NATIVE_OPS = dict(
    zip(ReduceType, ("sum", "max", "min", "product", "avg", "max", "min"), strict=True)
)


class Shard(native.Shard):
    """Dim `dim` is split into shards of the size rounded up, so the last may be short or empty."""

    def __init__(self, dim: int) -> None:
        if not isinstance(dim, int):
            raise ArgumentTypeError(f"Shard takes the number of a tensor's dim, not {dim!r}.")
        super().__init__(dim)

    def get_dim(self) -> int:
        """Return the dim that is sharded."""
        return self.dim

    def is_replicated(self) -> bool:
        """Return False."""
        return False

    def __reduce__(self) -> tuple[Any, ...]:
        return Shard, (self.dim,)

    def __str__(self) -> str:
        return repr(self)


class Replicate(native.Replicate):
    """Every rank along the axis holds the same values."""

    def is_replicated(self) -> bool:
        """Return True."""
        return True

    def __reduce__(self) -> tuple[Any, ...]:
        return Replicate, ()

    def __str__(self) -> str:
        return repr(self)


class Partial(native.Partial):
    """The value is the reduction of what the ranks along the axis hold."""

    def __init__(self, reduce_type: ReduceType = ReduceType.kRedSum) -> None:
        if not isinstance(reduce_type, ReduceType):
            raise ArgumentTypeError(f"Partial takes a ReduceType, not {reduce_type!r}.")
        super().__init__(_NATIVE_OPS[reduce_type])
        self._reduce_type = reduce_type

    def reduce_type(self) -> ReduceType:
        """Return the kind of reduction."""
        return self._reduce_type

    def is_replicated(self) -> bool:
        """Return False."""
        return False

    def __reduce__(self) -> tuple[Any, ...]:
        return Partial, (self._reduce_type,)

    def __repr__(self) -> str:
        return f"Partial(reduce_type={self._reduce_type.name.removeprefix('kRed').upper()})"

    __str__ = __repr__


class DistAttr:
    """This layout names, for each tensor dim, the mesh axis that shards it, or has None."""

    def __init__(self, mesh: ProcessMesh, sharding_specs: list[str | None]) -> None:
        self.process_mesh = checked_mesh(mesh)
        if not isinstance(sharding_specs, list):
            raise ArgumentError(f"sharding_specs must be a list, not {sharding_specs!r}.")
        self.sharding_specs = list(sharding_specs)
        self.dims_mapping = [-1 if name is None else axis_of(mesh, name) for name in sharding_specs]
        used = [axis for axis in self.dims_mapping if axis >= 0]
        if len(set(used)) < len(used):
            raise ArgumentError(f"{sharding_specs} shards two dims over one axis of {mesh!r}.")

    @property
    def placements(self) -> list[Placement]:
        """This is the same layout, as one placement for each mesh axis."""
        dims, axes = self.dims_mapping, range(self.process_mesh.ndim)
        return [Shard(dims.index(axis)) if axis in dims else Replicate() for axis in axes]


def checked_placements(
    placements: Sequence[Placement], mesh: ProcessMesh, ndim: int, tensor: str
) -> tuple[Placement, ...]:
    """Return them as PyTorch's own classes, with no negative dim. `tensor` is a name for errors."""
    problem = f"Cannot lay {tensor} out as {placements!r} on {mesh!r}"
    if not isinstance(placements, list | tuple) or len(placements) != mesh.ndim:
        raise ArgumentError(f"{problem}: give a list with one placement for each axis of the mesh.")
    checked: list[Placement] = []
    for placement in placements:
        if type(placement) in (Shard, native.Shard):
            dim = placement.dim
            if not -ndim <= dim < ndim:
                raise ArgumentError(f"{problem}: it has no dim {dim}.")
            checked.append(native.Shard(dim % ndim))
        elif type(placement) in (Replicate, native.Replicate):
            checked.append(native.Replicate())
        elif type(placement) in (Partial, native.Partial):
            checked.append(native.Partial(placement.reduce_op))
        else:
            raise ArgumentTypeError(f"{problem}: use Shard(dim), Replicate() or Partial().")
    if len({each for each in checked if each.is_partial()}) > 1:
        raise ArgumentError(f"{problem}: its value would depend on the order of the reductions.")
    return tuple(checked)
