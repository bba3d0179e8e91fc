"""What a step gives, whichever way it ran."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor

from oarlock.planner.plans import Plan

Check: TypeAlias = Callable[[Mapping[str, Tensor], bool], None]
"""Gets a step's gradients, and whether it changes anything else. If it raises, nothing changes."""


class Outcome(NamedTuple):
    #: What the caller gets. Its tensors are whole.
    returned: Any
    #: By key, this rank's shard of each gradient, where its parameter is updated.
    gradients: dict[str, Tensor]
    has_used_seed: bool
    plan: Plan
