"""Before each step the ranks compare their batches, and settle on a seed."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from oarlock.base.errors import CollectiveMismatchError
from oarlock.base.words import name_ranks
from oarlock.checkpoint.blocks import Scratch, checksum
from oarlock.comm import world


class Agreement(NamedTuple):
    #: The first rank's.
    seed: int
    #: Whether any rank's model has changed since its step was captured.
    is_stale: bool


class BatchCheck:
    """Ranks that are given different global batches would compute nonsense in silence."""

    def __init__(self) -> None:
        self._fingerprint: Callable[[Tensor], str] = Scratch().fingerprint

    def agree(
        self, tensors: Sequence[Tensor], needs_seed: bool, is_first: bool, is_stale: bool = False
    ) -> Agreement:
        """Raises unless the plain tensors are equal on all ranks."""
        seed = int(torch.randint(2**62, (), device="cpu")) if needs_seed else 0
        if (transport := world.member_transport(None)).size == 1:
            return Agreement(seed, is_stale)
        # Reading a GPU's tensors would stall every step.
        plain = (x for x in tensors if not isinstance(x, DTensor) and (x.is_cpu or is_first))
        summary = repr([[x.shape for x in tensors], [self._fingerprint(x.detach()) for x in plain]])
        own = torch.tensor(
            [int(checksum(summary.encode()), 16) >> 1, seed, is_stale], device=transport.home
        )
        transport.all_gather_single(gathered := own.new_empty(transport.size, 3), own, sync=True)
        digests, seeds, stale = gathered.T.tolist()
        if odd := [rank for rank, each in enumerate(digests) if each != digests[0]]:
            raise CollectiveMismatchError(
                f"The batch on {name_ranks(odd)} differs from rank 0's. A plain tensor is the "
                "global batch, the same on every rank: seed the ranks alike, or give to_static a "
                "loader from shard_dataloader, with which each reads only its share."
            )
        return Agreement(int(seeds[0]), any(stale))
