"""The 16-bit copies of the weights outlive a step, and are cast again only after a write."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from oarlock.runtime.state.seals import Seal, seal
from oarlock.tensor._torch import local_of


@dataclass
class _Copy:
    tensor: Tensor
    #: The copy is current for as long as this holds on its weight.
    seal: Seal | None = None


class WorkingCopies:
    """This holds, by a weight's key, the cast of this rank's shard that a program takes."""

    def __init__(self) -> None:
        self._copies: dict[str, _Copy] = {}
        #: The optimizer's step keeps a view of each of these weights.
        self.viewed: set[str] = set()

    def keep(self, dtypes: Mapping[str, torch.dtype], weights: Mapping[str, Tensor]) -> None:
        """From now on, keep copies of these weights in these dtypes, and no others."""
        self._copies = {k: x for k, x in self._copies.items() if x.tensor.dtype is dtypes.get(k)}
        for key in dtypes.keys() - self._copies.keys():
            self._copies[key] = _Copy(torch.empty_like(local_of(weights[key]), dtype=dtypes[key]))

    def get(self, key: str) -> Tensor | None:
        """Return the memory of a weight's copy, for the optimizer's step to write to."""
        return copy.tensor if (copy := self._copies.get(key)) else None

    def note_written(self, key: str, weight: Tensor) -> None:
        """Note that the copy, if the weight has one, has been given the weight's present values."""
        if copy := self._copies.get(key):
            copy.seal = seal(weight, key in self.viewed)

    def current(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return the copies, after casting each weight that may have changed."""
        copies = self._copies
        stale = [k for k, x in copies.items() if not (x.seal and x.seal.holds(weights[k]))]
        if stale:
            self._cast({key: local_of(weights[key]) for key in stale})
        for key in stale:
            self.note_written(key, weights[key])
        return {key: each.tensor for key, each in copies.items()}

    def _cast(self, shards: Mapping[str, Tensor]) -> None:
        for key, shard in shards.items():
            old = (copy := self._copies[key]).tensor
            if (old.shape, old.stride(), old.device) != (shard.shape, shard.stride(), shard.device):
                copy.tensor = torch.empty_like(shard, dtype=old.dtype)
        torch._foreach_copy_([self._copies[key].tensor for key in shards], [*shards.values()])
