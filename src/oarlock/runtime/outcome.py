"""What a step gives, whichever way it ran."""

from typing import Any, NamedTuple

from torch import Tensor

from oarlock.planner.plans import Plan


class Outcome(NamedTuple):
    #: What the caller gets. Its tensors are whole.
    returned: Any
    #: By key, this rank's shard of each gradient, where its parameter is updated.
    gradients: dict[str, Tensor]
    has_used_seed: bool
    plan: Plan
