"""What `DistModel` asks of whatever runs its steps: a captured graph, or the eager model."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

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
