"""Reshards tensors at once, along the paths for which `conversions` writes a program."""

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from oarlock.comm.transport import Transport
from oarlock.spmd import collectives
from oarlock.spmd.placement import (
    PARTIAL,
    Move,
    Placements,
    Seat,
    Split,
    replaced,
    route,
    splits_for,
)


class Hop(NamedTuple):
    move: Move
    splits: dict[str, Split]


def reshard_path(
    seat: Seat, shape: Sequence[int], source: Placements, target: Placements
) -> tuple[Hop, ...]:
    hops = []
    for move in route(source, target):
        hops.append(Hop(move, splits_for(move, seat, shape, source)))
        source = replaced(source, move.axis, move.target)
    return tuple(hops)


class Resharder:
    def __init__(
        self, seat: Seat, groups: Sequence[Transport], before_collective: Callable[[int], None]
    ) -> None:
        """`before_collective` is given the digest that comes with the tensors."""
        self.seat, self._groups, self._before_collective = seat, groups, before_collective
        #: By collective, axis and purpose: the calls so far, and their bytes.
        self.calls, self.nbytes = Counter[tuple[str, int, str]](), Counter[tuple[str, int, str]]()

    def reshard(
        self, local: Tensor, path: Sequence[Hop], digest: int, purpose: str, is_transposed: bool
    ) -> Tensor:
        """It may be `local` itself, or a view of it. All ranks must agree if it `is_transposed`."""
        for hop in path:
            (local,) = self._hop([local], [hop], digest, purpose, is_transposed=is_transposed)
        return local

    def reshard_together(
        self,
        tensors: Sequence[Tensor],
        paths: Sequence[Sequence[Hop]],
        digest: int,
        may_overwrite: bool,
    ) -> list[Tensor]:
        """Those that take the same collective share one."""
        tensors = list(tensors)
        for step in range(max(map(len, paths), default=0)):
            buckets: dict[Any, list[int]] = defaultdict(list)
            for index, path in enumerate(paths):
                if step < len(path):
                    move = path[step].move
                    buckets[move.collective or index, move.axis, tensors[index].dtype].append(index)
            for bucket in buckets.values():
                hops = [paths[index][step] for index in bucket]
                results = self._hop(
                    [tensors[index] for index in bucket], hops, digest, "", may_overwrite
                )
                for index, result in zip(bucket, results, strict=True):
                    tensors[index] = result
        return tensors

    def _hop(
        self,
        tensors: list[Tensor],
        hops: Sequence[Hop],
        digest: int,
        purpose: str,
        may_overwrite: bool = False,
        is_transposed: bool = False,
    ) -> list[Tensor]:
        move, splits = hops[0]
        if (name := move.collective) is None:
            return [self._locally(tensors[0], hops[0])]
        self._before_collective(hash((digest, move.axis)))
        arguments: dict[str, Any] = {key: [each.splits[key] for each in hops] for key in splits}
        run = functools.partial(collectives.COLLECTIVES[name], line=self._groups[move.axis])
        results: list[Tensor]
        if (
            name == "all_gather"
            and tensors[0].dim() == 2
            and splits["splits"].dim == 1
            and is_transposed
        ):
            # A linear layer's transposed weight travels as it is stored, with no copy.
            results = [run(tensors=[tensors[0].T], splits=[splits["splits"]._replace(dim=0)])[0].T]
        elif name == "all_reduce":
            results = run(tensors=tensors, in_place=may_overwrite and tensors[0].is_contiguous())
        else:
            results = run(tensors=tensors, **arguments)
        wholes = results if name == "all_gather" else tensors
        self.calls[name, move.axis, purpose] += 1
        self.nbytes[name, move.axis, purpose] += sum(each.nbytes for each in wholes)
        return results

    def _locally(self, tensor: Tensor, hop: Hop) -> Tensor:
        rank = self.seat.place[hop.move.axis]
        if hop.move.target is PARTIAL:
            return tensor.new_zeros(tensor.shape) if rank else tensor
        split = hop.splits["splits"]
        return split.pieces(tensor)[rank].flatten(split.dim, split.dim + 1)
