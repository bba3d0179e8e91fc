"""Each of a list of optimizers has an update of its own, so one that can step on shards does."""

from collections.abc import Mapping

from torch import Tensor

from oarlock.base.errors import UsageError
from oarlock.parallel.update.step import Closure
from oarlock.runtime.optimizer.combined import CombinedOptimizer, members_of
from oarlock.runtime.optimizer.planned_update import PlannedUpdate
from oarlock.runtime.state.model_state import ModelState
from oarlock.tensor.mesh import ProcessMesh


class CombinedUpdate:
    """This stands in for a `PlannedUpdate`, and steps the optimizers in the order of their list."""

    is_fused_adam = False

    def __init__(
        self, state: ModelState, optimizer: CombinedOptimizer, mesh: ProcessMesh, bucket_bytes: int
    ) -> None:
        self.optimizer = optimizer
        self.parameter_shardings, self.device = state.parameter_shardings, state.policy.host
        self._updates = [PlannedUpdate(state, x, mesh, bucket_bytes) for x in members_of(optimizer)]

    @property
    def is_observed(self) -> bool:
        """One optimizer's hook may read the gradients of another's parameters."""
        return any(each.is_observed for each in self._updates)

    def step(self, closure: Closure | None = None) -> None:
        if closure:
            raise UsageError(
                "An optimizer that needs a closure cannot be one of a list, since the others would "
                "not know on which pass to step. Give it all the parameters, and pass it alone."
            )
        for each in self._updates:
            each.step()

    def step_on(self, shards: Mapping[int, Tensor]) -> None:
        for each in self._updates:
            each.step_on(shards)

    def shard_of(self, parameter: Tensor, gradient: Tensor) -> Tensor:
        return self._updates[0].shard_of(parameter, gradient)  # it depends only on the plan
