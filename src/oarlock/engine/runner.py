"""What `DistModel` asks of whatever runs its steps: a captured graph, or the eager model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from oarlock.base.errors import CollectiveMismatchError, name_ranks
from oarlock.checkpoint.blocks import Scratch, checksum
from oarlock.comm import world
from oarlock.engine.call import Call
from oarlock.planner.plan import Plan


class Runner(ABC):
    #: That of the latest call.
    plan: Plan | None = None

    @abstractmethod
    def prepare(self, call: Call) -> None:
        """Plans for such a call, without making it."""

    @abstractmethod
    def run(self, call: Call, loss_weight: float) -> Any:
        """What the step returns. In training, it adds to the gradients."""

    @abstractmethod
    def gradient_norm(self) -> Tensor: ...

    @abstractmethod
    def update(self, factor: Tensor | float) -> None:
        """Steps the optimizer with the gradients times `factor`, and drops them."""

    @abstractmethod
    def drop_gradients(self) -> None: ...

    @abstractmethod
    def rehearse(self, call: Call, loss_weight: float) -> tuple[Any, Mapping[str, Tensor]]:
        """`run`, with no randomness and no effect. It gives the gradients too."""

    @abstractmethod
    def plain_model(self) -> nn.Module:
        """A whole copy."""

    def initialize(self) -> None:  # noqa: B027
        """Gives values to what was built on the meta device, and has not been loaded."""


class BatchCheck:
    """Ranks that are given different global batches would compute nonsense in silence."""

    def __init__(self) -> None:
        self._fingerprint: Callable[[Tensor], str] = Scratch().fingerprint

    def agree(self, tensors: Sequence[Tensor], needs_seed: bool, is_first: bool) -> int:
        """Raises unless the plain tensors are equal on all ranks. Returns the first rank's seed."""
        seed = int(torch.randint(2**62, (), device="cpu")) if needs_seed else 0
        if (transport := world.member_transport(None)).size == 1:
            return seed
        # Reading a GPU's tensors would stall every step.
        plain = (x for x in tensors if not isinstance(x, DTensor) and (x.is_cpu or is_first))
        summary = repr([[x.shape for x in tensors], [self._fingerprint(x.detach()) for x in plain]])
        own = torch.tensor([int(checksum(summary.encode()), 16) >> 1, seed], device=transport.home)
        transport.all_gather_single(gathered := own.new_empty(transport.size, 2), own, sync=True)
        digests, seeds = gathered.T.tolist()
        if odd := [rank for rank, each in enumerate(digests) if each != digests[0]]:
            raise CollectiveMismatchError(
                f"The batch on {name_ranks(odd)} differs from rank 0's. A plain tensor is the "
                "global batch, the same on every rank: seed the ranks alike, or give to_static a "
                "loader from shard_dataloader, with which each reads only its share."
            )
        return int(seeds[0])
