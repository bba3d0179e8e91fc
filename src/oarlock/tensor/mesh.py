"""A mesh is a grid of ranks. It is only a description, and needs no running job."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import numpy.typing as npt

from oarlock.base.errors import ArgumentError, ArgumentTypeError, UsageError, unknown_name
from oarlock.comm import world
from oarlock.comm.group import Group

_entered: list["ProcessMesh"] = []
_unique_ids: dict["ProcessMesh", int] = {}


class ProcessMesh:
    """A mesh arranges global ranks, in any order, along named axes.

    Give `mesh` as nested lists or an array, or give `shape` and `process_ids`. Axes are called
    `d0`, `d1`, ... by default. Meshes are equal if their shapes and ranks are, whatever the names.

    >>> mesh = ProcessMesh([[0, 1, 2], [3, 4, 5]], ["dp", "tp"])
    >>> print(mesh[:, 1])
    shape [2], process_ids [1, 4], dim_names ['dp']
    """

    def __init__(
        self,
        mesh: npt.ArrayLike | None = None,
        dim_names: Sequence[str] | None = None,
        shape: Sequence[int] | None = None,
        process_ids: Sequence[int] | None = None,
    ) -> None:
        if (mesh is None) == (shape is None or process_ids is None):
            raise ArgumentError("Give ProcessMesh either mesh, or both shape and process_ids.")
        try:
            grid = np.array(process_ids).reshape(shape or ()) if mesh is None else np.array(mesh)
        except ValueError as error:
            raise ArgumentError(f"These ranks do not form a grid: {error}") from None
        ids = grid.ravel().tolist()
        if not (grid.ndim and ids) or grid.dtype.kind not in "iu" or min(ids) < 0:
            raise ArgumentError(f"A mesh is a list of ranks, ints from 0 up, not {grid.tolist()}.")
        if len(set(ids)) < len(ids):
            raise ArgumentError(f"The mesh {grid.tolist()} lists a rank more than once.")
        names = [f"d{axis}" for axis in range(grid.ndim)] if dim_names is None else dim_names
        if isinstance(names, str) or not len(names) == len(set(names)) == grid.ndim:
            raise ArgumentError(
                f"The mesh {grid.tolist()} needs a list of {grid.ndim} distinct dim_names, "
                f"not {names!r}."
            )
        self._grid = grid
        self._names = tuple(names)
        self._key = (grid.shape, tuple(ids))
        self._coordinates = dict(zip(ids, np.ndindex(grid.shape), strict=True))

    @property
    def mesh(self) -> npt.NDArray[Any]:
        """This array holds the ranks."""
        return self._grid.copy()

    @property
    def shape(self) -> list[int]:
        """The shape lists the length of each axis."""
        return list(self._grid.shape)

    @property
    def ndim(self) -> int:
        """This is the number of axes."""
        return self._grid.ndim

    @property
    def size(self) -> int:
        """This is the number of ranks."""
        return self._grid.size

    @property
    def process_ids(self) -> list[int]:
        """This lists the ranks, row by row."""
        return list(self._coordinates)

    @property
    def dim_names(self) -> list[str]:
        """This lists the name of each axis."""
        return list(self._names)

    @property
    def unique_id(self) -> int:
        """Equal meshes share this number within a process."""
        return _unique_ids.setdefault(self, len(_unique_ids) + 1)

    def dim_size(self, dim: int | str) -> int:
        """Return the length of the axis with this number or name."""
        return int(self._grid.shape[axis_of(self, dim)])

    get_dim_size = dim_size

    def contains(self, process_id: int) -> bool:
        """Return whether the rank is in the mesh."""
        return process_id in self._coordinates

    __contains__ = contains

    def empty(self) -> bool:
        """Return False, since a mesh has at least one rank."""
        return False

    def get_rank_by_dim_and_process_id(self, dim: int | str, process_id: int) -> int:
        """Return the rank's coordinate along an axis, or -1 if it is not in the mesh."""
        axis, coordinates = axis_of(self, dim), coordinates_of(self, process_id)
        return -1 if coordinates is None else coordinates[axis]

    def get_mesh_with_dim(self, dim_name: str, index: int | None = None) -> "ProcessMesh":
        """Return the mesh with that axis moved to the front or, given `index`, that slice of it."""
        axis = axis_of(self, dim_name)
        names = [self._names[axis], *self._names[:axis], *self._names[axis + 1 :]]
        moved = ProcessMesh(np.moveaxis(self._grid, axis, 0), names)
        return moved if index is None else moved[index]

    def get_submesh_with_dim(self, dim_name: str) -> "ProcessMesh":
        """Return the ranks that differ from this one only along that axis, as a mesh."""
        axis, coordinates = axis_of(self, dim_name), coordinates_of(self, world.get_rank())
        if coordinates is None:
            raise UsageError(f"Rank {world.get_rank()} is not in {self!r}.")
        return self[(*coordinates[:axis], slice(None), *coordinates[axis + 1 :])]

    def get_group(self, dim_name: str | None = None) -> Group:
        """Return this rank's group along that axis, in the mesh's order.

        Unlike `new_group`, it needs to be called only by the group's members.
        """
        if dim_name is None and self.ndim > 1:
            raise ArgumentError(f"Name the axis: {self!r} has several.")
        return world.group_of(self.get_submesh_with_dim(dim_name or self._names[0]).process_ids)

    def __getitem__(self, index: int | slice | str | tuple[int | slice, ...]) -> "ProcessMesh":
        if isinstance(index, str):
            return self.get_submesh_with_dim(index)
        parts = index if isinstance(index, tuple) else (index,)
        if not all(isinstance(part, int | np.integer | slice) for part in parts):
            raise ArgumentTypeError(f"Index a mesh with ints, slices or an axis's name: {index!r}.")
        grid = self._grid[parts]
        dropped = {axis for axis, part in enumerate(parts) if not isinstance(part, slice)}
        names = [name for axis, name in enumerate(self._names) if axis not in dropped]
        return ProcessMesh(np.atleast_1d(grid), names or None)

    def __enter__(self) -> Self:
        """Make this the mesh that `shard_op` uses by default."""
        _entered.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        _entered.pop()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ProcessMesh) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __str__(self) -> str:
        return f"shape {self.shape}, process_ids {self.process_ids}, dim_names {self.dim_names}"

    def __repr__(self) -> str:
        return f"ProcessMesh({self._grid.tolist()}, {self.dim_names})"


def axis_of(mesh: ProcessMesh, axis: int | str) -> int:
    if isinstance(axis, str):
        if axis not in mesh._names:
            raise unknown_name(f"axis of {mesh!r}:", axis, mesh._names)
        return mesh._names.index(axis)
    if not -mesh.ndim <= axis < mesh.ndim:
        raise ArgumentError(f"{mesh!r} has no axis {axis}.")
    return axis % mesh.ndim


def coordinates_of(mesh: ProcessMesh, rank: int) -> tuple[int, ...] | None:
    return mesh._coordinates.get(rank)


def rank_at(mesh: ProcessMesh, coordinates: Sequence[int]) -> int:
    return int(mesh._grid[tuple(coordinates)])


def current_mesh() -> ProcessMesh | None:
    return _entered[-1] if _entered else None


def checked_mesh(mesh: object) -> ProcessMesh:
    if not isinstance(mesh, ProcessMesh):
        raise ArgumentError(f"Expected a ProcessMesh, not {mesh!r}.")
    return mesh
