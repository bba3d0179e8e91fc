"""A step has the same kind of outcome, whether it ran captured or eagerly."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor

from oarlock.planner.plans import Plan

Check: TypeAlias = Callable[[Mapping[str, Tensor], bool], None]
"""A check is given a step's gradients, and whether the step changes anything else.

If the check raises, nothing changes.
"""


class Outcome(NamedTuple):
    #: The caller gets this. Its tensors are whole.
    returned: Any
    #: This has, by key, this rank's shard of each gradient, in the placements of the update.
    gradients: dict[str, Tensor]
    has_used_seed: bool
    plan: Plan
