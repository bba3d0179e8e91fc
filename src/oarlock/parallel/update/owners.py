"""Ranks divide the work on whole tensors among them, in rounds that give each rank one tensor."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from oarlock.comm import world
from oarlock.tensor.layout import Layout, part
from oarlock.tensor.mesh import coordinates_of
from oarlock.tensor.move import transport_over
from oarlock.tensor.patches import Runs, patches_in, runs_of, shape_of


class Distribution(NamedTuple):
    """A tensor of this shape lies in this layout."""

    layout: Layout
    shape: torch.Size

    def runs(self, rank: int) -> Runs:
        return runs_of(self.layout, self.shape, rank)

    def holders_for(self, rank: int) -> set[int]:
        """Return the ranks that hold one copy of the tensor between them, this one among them."""
        mesh, placements = self.layout.mesh, self.layout.placements
        pairs = zip(coordinates_of(mesh, rank) or (), placements, strict=True)
        index = tuple(slice(i, i + 1) if each.is_replicate() else slice(None) for i, each in pairs)
        return set(mesh.mesh[index].ravel().tolist())


class OwnerRound:
    """The n-th of `ranks` owns the n-th tensor. Each direction takes one all-to-all.

    There may be fewer tensors than ranks. All must lie on meshes of exactly these ranks.
    """

    def __init__(self, ranks: Sequence[int], tensors: Sequence[Distribution]) -> None:
        self._ranks, self._tensors, self._rank = ranks, tensors, world.get_rank()
        self._owned = dict(zip(ranks, tensors, strict=False))

    def gather(self, shards: Sequence[Tensor]) -> Tensor | None:
        """Given this rank's shard of each tensor, return the whole of any that it owns."""
        like, own = shards[0], self._owned.get(self._rank)
        sent = {
            owner: shard
            for (owner, tensor), shard in zip(self._owned.items(), shards, strict=True)
            if self._rank in tensor.holders_for(owner)
        }
        runs = {each: own.runs(each) for each in own.holders_for(self._rank)} if own else {}
        received = {rank: like.new_empty(shape_of(each)) for rank, each in runs.items()}
        self._exchange(received, sent, like)
        if own is None:
            return None
        whole = like.new_empty(own.shape)
        for rank, shard in received.items():
            for box, view in patches_in(shard, runs[rank]):
                part(whole, box).copy_(view)
        return whole

    def scatter(self, whole: Tensor | None, like: Tensor) -> list[Tensor]:
        """Do the reverse of `gather`. `like` has the dtype and the device of the tensors."""
        sent = {}
        if whole is not None:
            runs = {each: self._owned[self._rank].runs(each) for each in self._ranks}
            shards = {each: _shard_of(whole, each) for each in set(runs.values())}
            sent = {rank: shards[each] for rank, each in runs.items()}
        received = {
            owner: like.new_empty(shape_of(tensor.runs(self._rank)))
            for owner, tensor in self._owned.items()
        }
        self._exchange(received, sent, like)
        return [*received.values()]

    def _exchange(self, received: dict[int, Tensor], sent: dict[int, Tensor], like: Tensor) -> None:
        if len(self._ranks) == 1:
            received[self._rank].copy_(sent[self._rank])
            return
        transport, nothing = transport_over(self._tensors[0].layout.mesh), like.new_empty(0)
        outputs, inputs = (
            [side.get(peer, nothing).reshape(-1) for peer in transport.ranks]
            for side in (received, sent)
        )
        transport.alltoall(outputs, inputs, sync=True)


def _shard_of(whole: Tensor, runs: Runs) -> Tensor:
    shard = whole.new_empty(shape_of(runs))
    for box, view in patches_in(shard, runs):
        view.copy_(part(whole, box))
    return shard
