"""Emits whatever brings values from the layouts that they have to the layouts that are needed."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import fx

from oarlock.graph.capture.builder import is_zeros
from oarlock.graph.program import (
    InputRole,
    NodeMeta,
    Program,
    Resharding,
    RunsOn,
    TensorType,
    Value,
    meta_of,
    runs_on,
    type_of,
)
from oarlock.spmd import collectives
from oarlock.spmd.placement import (
    PARTIAL,
    MeshCoordinate,
    Move,
    Placements,
    Split,
    moves_between,
    replaced,
    splits_for,
)
from oarlock.spmd.sharding import ProgramSharding
from oarlock.spmd.use_def import type_of_value

aten = torch.ops.aten


def axis_group_key(axis: int) -> str:
    return f"axis {axis}"


def is_weight(value: Value) -> bool:
    """A parameter, or its working copy."""
    meta = meta_of(value[0])
    return meta.role is InputRole.PARAMETER or meta.is_working_copy


class Need(NamedTuple):
    value: Value
    placements: Placements


@dataclass
class _ReshardPath:
    value: Value
    placements: Placements
    node: fx.Node
    moves: list[Move]
    is_gathered: bool

    def splits(self, coordinate: MeshCoordinate) -> dict[str, Split]:
        return splits_for(
            self.moves[0], coordinate, type_of_value(self.value).shape, self.placements
        )


class GraphResharder:
    """Every rank must group its collectives alike, so sizes are those of the first seat."""

    def __init__(
        self,
        program: Program,
        sharding: ProgramSharding,
        coordinate: MeshCoordinate,
        device: torch.device,
    ) -> None:
        self.backward = False
        self._program = program
        self._sharding = sharding
        self._coordinate = coordinate
        self._device = device
        self._versions: dict[Value, dict[Placements, fx.Node]] = defaultdict(dict)
        self._gathered: set[Need] = set()
        self._groups = [
            program.add_input(axis_group_key(a), InputRole.RUNTIME, None)
            for a in range(len(coordinate.mesh))
        ]

    def has(self, value: Value, placements: Placements, node: fx.Node) -> None:
        self._versions[value][placements] = node

    def __contains__(self, need: Need) -> bool:
        return need.placements in self._versions[need.value]

    def nbytes(self, need: Need) -> int:
        shape, dtype = type_of_value(need.value)
        return (
            math.prod(MeshCoordinate.first(self._coordinate.mesh).shape(shape, need.placements))
            * dtype.itemsize
        )

    def forget_gathered(self) -> None:
        """What is forgotten between two passes is freed after the one, and gathered again."""
        sharding = self._sharding
        for need in list(self._gathered):
            if not sharding.keeps_weights if is_weight(need.value) else sharding.regather:
                del self._versions[need.value][need.placements]
                self._gathered.remove(need)

    def fetch(self, needs: Sequence[Need]) -> list[fx.Node]:
        paths = [self._path_to(each) for each in dict.fromkeys(needs) if each not in self]
        while paths:
            for batch in self._batches(paths):
                for path, node in zip(batch, self._emit(batch), strict=True):
                    self._advance(path, node)
            paths = [each for each in paths if each.moves]
        return [self._versions[value][placements] for value, placements in needs]

    def _path_to(self, need: Need) -> _ReshardPath:
        versions = self._versions[need.value]
        routes = {placements: moves_between(placements, need.placements) for placements in versions}
        start = min(routes, key=lambda each: sum(bool(move.collective) for move in routes[each]))
        return _ReshardPath(
            need.value,
            start,
            versions[start],
            routes[start],
            Need(need.value, start) in self._gathered,
        )

    def _advance(self, path: _ReshardPath, node: fx.Node) -> None:
        move = path.moves.pop(0)
        path.node, path.placements = (
            node,
            replaced(path.placements, move.axis, move.target),
        )
        path.is_gathered |= move.collective == "all_gather"
        if (need := Need(path.value, path.placements)) not in self:
            self.has(*need, node)
            self._gathered |= {need} if path.is_gathered else set()

    def _batches(self, paths: list[_ReshardPath]) -> Iterator[list[_ReshardPath]]:
        together = defaultdict(list)
        for each in paths:
            move = each.moves[0]
            layouts = each.placements, replaced(each.placements, move.axis, move.target)
            nbytes = max(self.nbytes(Need(each.value, layout)) for layout in layouts)
            if (
                move.collective
                and nbytes < collectives.UNBUCKETED_FRACTION * self._sharding.bucket_bytes
            ):
                dtype, when = type_of(each.node).dtype, self._meta(each).runs_on
                together[move.collective, move.axis, dtype, when].append(each)
            else:
                yield [each]
        yield from together.values()

    def _emit(self, batch: list[_ReshardPath]) -> list[fx.Node]:
        move, coordinate, types = (
            batch[0].moves[0],
            self._coordinate,
            [self._next_type(each) for each in batch],
        )
        if move.collective is None:
            return [self._locally(batch[0], types[0])]
        arguments: dict[str, Any] = {
            "group": self._groups[move.axis],
            "tensors": [x.node for x in batch],
        }
        for each in batch:
            for name, split in each.splits(coordinate).items():
                arguments.setdefault(name, []).append(split)
        wholes = (
            types if move.collective == "all_gather" else [type_of(each.node) for each in batch]
        )
        nbytes, copies = sum(each.nbytes for each in wholes), _copies(arguments, wholes)
        node = self._program.add(
            collectives.COLLECTIVES[move.collective],
            arguments,
            types,
            self._meta(batch[0])._replace(
                resharding=Resharding(
                    move.axis, [each.value for each in batch], nbytes, nbytes * copies
                ),
                workspace=nbytes * copies,
            ),
        )
        return [self._program.item(node, index) for index in range(len(batch))]

    def _locally(self, path: _ReshardPath, type: TensorType) -> fx.Node:
        move, source, add = path.moves[0], path.node, self._program.add
        peer = self._coordinate.indices[move.axis]
        if move.target is PARTIAL and (peer == 0 or is_zeros(source)):
            return source
        if move.target is PARTIAL:
            zeros = {
                "size": [*type.shape],
                "fill_value": 0,
                "dtype": type.dtype,
                "device": self._device,
            }
            return add(aten.full.default, zeros, type, self._meta(path))
        split = path.splits(self._coordinate)["splits"]
        if source.op == "placeholder" and is_one_run(split, type):
            start = sum(split.lengths[:peer])
            rows = {
                "self": source,
                "dim": split.dim,
                "start": start,
                "end": start + split.lengths[peer],
            }
            return add(aten.slice.Tensor, rows, type, self._meta(path))
        piece = {"whole": source, "split": split, "peer": peer}
        return add(collectives.take, piece, type, self._meta(path))

    def _meta(self, path: _ReshardPath) -> NodeMeta:
        when = runs_on(path.node)
        if is_weight(path.value):
            when = RunsOn.FIRST if self._sharding.keeps_weights else RunsOn.EVERY
        return NodeMeta(backward=self.backward, runs_on=when)

    def _next_type(self, path: _ReshardPath) -> TensorType:
        move, (shape, dtype) = path.moves[0], type_of_value(path.value)
        placements = replaced(path.placements, move.axis, move.target)
        return TensorType(self._coordinate.shape(shape, placements), dtype)


def is_one_run(split: Split, type: TensorType) -> bool:
    """Whether each peer's piece is contiguous."""
    return split.groups * math.prod(type.shape[: split.dim]) == 1


def _copies(arguments: dict[str, Any], types: Sequence[TensorType]) -> int:
    """How many times a collective copies its tensors aside. An all-reduce's copy is its result."""
    sides = [arguments[name] for name in ("splits", "joins") if name in arguments]
    return sum(len(types) > 1 or not is_one_run(splits[0], types[0]) for splits in sides)
