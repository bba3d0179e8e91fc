"""This module takes the step of `torch.optim.Muon` on shards, and orthogonalises each matrix once.

Momentum and weight decay are elementwise, so each rank applies them to its own shards. Only the
Newton-Schulz iteration needs a whole matrix. That runs on one of the matrix's ranks, its owner, to
which the update travels in bfloat16, as the iteration would round it anyway.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from oarlock.comm import world
from oarlock.parallel.update import _torch
from oarlock.parallel.update.owners import Distribution, OwnerRound

_MOMENTUM = "momentum_buffer"


class MatrixShard(NamedTuple):
    """This is a rank's shard of a parameter, which has a `.grad`, and that of its state."""

    value: Tensor
    state: dict[str, Any]
    group: Mapping[str, Any]
    distribution: Distribution
    #: The iteration runs here, even if the state has been offloaded.
    device: torch.device


@torch.no_grad()
def step_muon(matrices: Iterable[MatrixShard]) -> None:
    """Update the shards, and drop their gradients. All ranks of their meshes call this."""
    by_ranks = defaultdict[tuple[int, ...], list[MatrixShard]](list)
    for each in matrices:
        if _MOMENTUM not in each.state:
            each.state[_MOMENTUM] = torch.zeros_like(each.value)
        if world.get_rank() in (mesh := each.distribution.layout.mesh):
            by_ranks[tuple(sorted(mesh.process_ids))].append(each)
        else:
            each.value.grad = None
    for ranks, listed in sorted(by_ranks.items()):
        # A round lasts as long as its costliest matrix does, so like ones go together.
        listed.sort(key=lambda x: -x.distribution.shape.numel() * min(x.distribution.shape))
        for start in range(0, len(listed), len(ranks)):
            _step_round(ranks, listed[start : start + len(ranks)])


def _step_round(ranks: Sequence[int], matrices: Sequence[MatrixShard]) -> None:
    owners = OwnerRound(ranks, [each.distribution for each in matrices])
    like, result = torch.empty(0, dtype=torch.bfloat16, device=matrices[0].device), None
    whole = owners.gather([_with_momentum(each).to(like) for each in matrices])
    if whole is not None:
        result = _torch.orthogonalized(whole, matrices[ranks.index(world.get_rank())].group)
    for each, update in zip(matrices, owners.scatter(result, like), strict=True):
        rate, group = float(each.group["lr"]), each.group
        adjusted = _torch.muon_rate(rate, group["adjust_lr_fn"], each.distribution.shape)
        each.value.mul_(1 - rate * group["weight_decay"])
        each.value.add_(update.to(each.value.device), alpha=-adjusted)
    if any(map(_iterates_on_momentum, matrices)):
        for each, momentum in zip(matrices, owners.scatter(whole, like), strict=True):
            if _iterates_on_momentum(each):
                each.state[_MOMENTUM].copy_(momentum)


def _with_momentum(matrix: MatrixShard) -> Tensor:
    """Move the gradient into the momentum, and return the update that is to be orthogonalised."""
    (gradient, matrix.value.grad), beta = (matrix.value.grad, None), matrix.group["momentum"]
    assert gradient is not None
    momentum: Tensor = matrix.state[_MOMENTUM].lerp_(gradient, 1 - beta)
    return gradient.lerp(momentum, beta) if matrix.group["nesterov"] else momentum


def _iterates_on_momentum(matrix: MatrixShard) -> bool:
    """Tell whether one process would pass the momentum itself, which the iteration then scales."""
    return matrix.value.dtype is torch.bfloat16 and not matrix.group["nesterov"]
