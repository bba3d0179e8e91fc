"""What `DistModel` asks of whatever runs its steps: a captured graph, or the eager model."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from oarlock.base.errors import CollectiveMismatchError, name_ranks
from oarlock.checkpoint.blocks import Scratch, checksum
from oarlock.comm import world
from oarlock.engine.call import Call
from oarlock.planner.plans import Plan
from oarlock.program._torch import tensor_tables
from oarlock.program.attributes import lending, modules_in
from oarlock.tensor.api import on_every_rank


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

    @abstractmethod
    def unsharded(self) -> contextlib.AbstractContextManager[tuple[nn.Module, dict[int, Tensor]]]:
        """A model to run as one process would, and by `id` the copies that the user's now holds.

        A loss may read the user's model, as a penalty on the weights does.
        """

    def initialize(self) -> None:  # noqa: B027
        """Gives values to what was built on the meta device, and has not been loaded."""


@contextlib.contextmanager
def holding_copies(
    roots: Sequence[nn.Module], made: Mapping[int, Tensor] | None = None
) -> Iterator[dict[int, Tensor]]:
    """The modules hold whole copies of their tensors, so that running them changes nothing."""
    copies = dict(made or {})
    for module in modules_in(roots):
        for each in (x for table in (vars(module), *tensor_tables(module)) for x in table.values()):
            if isinstance(each, Tensor) and id(each) not in copies:
                copy = on_every_rank(each.detach()).clone().requires_grad_(each.requires_grad)
                is_parameter = isinstance(each, nn.Parameter)
                copies[id(each)] = nn.Parameter(copy, each.requires_grad) if is_parameter else copy
    with lending(roots, copies):
        yield copies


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
