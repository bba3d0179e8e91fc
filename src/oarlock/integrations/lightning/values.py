"""Lightning reads values on one rank, as for a progress bar or a file. So they are made whole."""

from typing import Any

from torch import Tensor

import oarlock.distributed as dist
from oarlock.parallel.trees import map_leaves


def whole(values: Any) -> Any:
    """Return the values with plain tensors in place of sharded ones. All ranks call it."""
    return map_leaves(lambda x: dist.unshard_dtensor(x) if isinstance(x, Tensor) else x, values)


def whole_on_first_rank(state: Any) -> Any:
    """Gather the state into the first rank's host memory, a tensor at a time. All ranks call it."""

    def gathered(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor) or (value := dist.unshard_dtensor(leaf)) is leaf:
            return leaf
        return value.detach().cpu() if dist.get_rank() == 0 else None

    return map_leaves(gathered, state)
