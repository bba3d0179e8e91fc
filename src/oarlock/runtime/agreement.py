"""Before each step the ranks compare their inputs, and settle on a seed and a way to run."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, optim
from torch.distributed.tensor import DTensor

from oarlock.base.errors import CollectiveMismatchError
from oarlock.base.words import name_ranks
from oarlock.checkpoint.blocks import Scratch
from oarlock.comm import world
from oarlock.graph.guards import is_plain
from oarlock.runtime.digests import Contents, digest_of

_BATCH = (
    "The batch on {} differs from rank 0's. A plain tensor is the global batch, the same on every "
    "rank: seed the ranks alike, or give to_static a loader from shard_dataloader, with which each "
    "reads only its share."
)
_OPTIMIZER = (
    "The optimizer's settings on {}, such as the learning rate, differ from rank 0's. Every rank "
    "must step its scheduler alike."
)
_CONSTANTS = (
    "A tensor that the model or the loss reads has other values on {} than on rank 0. Every rank "
    "must compute the same step: seed the ranks alike before making it."
)


class Agreed(NamedTuple):
    #: The first rank's.
    seed: int
    has_same_program: bool


class Agreement:
    """Ranks that differ in any of this would drift apart in silence."""

    def __init__(self, optimizer: optim.Optimizer | None, contents: Contents) -> None:
        self._optimizer, self._contents, self._scratch = optimizer, contents, Scratch()
        self._is_first = True

    def reach(self, batch: Sequence[Tensor], program: int, constants: Iterable[Tensor]) -> Agreed:
        """`program` is the number of the one that this rank would run, and `constants` its inputs.

        The seed is the default generator's next draw, which is left for `draw_seed` to take.
        """
        with torch.random.fork_rng([]):
            seed = draw_seed()
        if (transport := world.member_transport(None)).size == 1:
            return Agreed(seed, True)
        values = [*map(self._contents.digest, constants)]
        digests = map(digest_of, (self._summary(batch), self._settings(), values))
        own = torch.tensor([seed, program, *digests], device=transport.home)
        transport.all_gather_single(gathered := own.new_empty(transport.size, 5), own, sync=True)
        seeds, programs, batches, settings, values = gathered.T.tolist()
        _check_equal(batches, _BATCH)
        _check_equal(settings, _OPTIMIZER)
        if has_same_program := len(set(programs)) == 1:
            _check_equal(values, _CONSTANTS)
        self._is_first &= not batch
        return Agreed(seeds[0], has_same_program)

    def _summary(self, batch: Sequence[Tensor]) -> list[Any]:
        # Reading a GPU's tensors would stall every step.
        plain = (x for x in batch if not isinstance(x, DTensor) and (x.is_cpu or self._is_first))
        dense = (each.detach() for each in plain if not each.is_nested)
        shapes = [each.is_nested or each.shape for each in batch]
        return [shapes, [self._scratch.fingerprint(each.to_dense()) for each in dense]]

    def _settings(self) -> list[Any]:
        groups = self._optimizer.param_groups if self._optimizer else []
        return [
            self._contents.digest(each) if isinstance(each, Tensor) else each
            for group in groups
            for each in group.values()
            if isinstance(each, Tensor) or is_plain(each)
        ]


def draw_seed() -> int:
    return int(torch.randint(2**62, (), device="cpu"))


def _check_equal(digests: Sequence[int], message: str) -> None:
    if odd := [rank for rank, each in enumerate(digests) if each != digests[0]]:
        raise CollectiveMismatchError(message.format(name_ranks(odd)))
