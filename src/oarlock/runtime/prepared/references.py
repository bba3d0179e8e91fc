"""A plan replaces weights in the middle of a script's loop, which may have tables of them.

A replaced weight forwards every operator, but it is another key than its replacement. A lookup with
what `model.parameters()` now gives would miss, and often in silence.
"""

import gc
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from oarlock.tensor.replaced import current


def redirect_references(replaced: Sequence[Tensor]) -> None:
    """Put the replacements into every dict, set and list that has one of these tensors."""
    new = {id(each): current(each) for each in replaced}

    def latest(value: Any) -> Any:
        return new.get(id(value), value)

    for holder in gc.get_referrers(*replaced):
        if isinstance(holder, dict):
            items = [(latest(key), latest(value)) for key, value in holder.items()]
            holder.clear()
            for key, value in items:
                holder[key] = value
        elif isinstance(holder, list):
            holder[:] = map(latest, holder)
        elif isinstance(holder, set):
            members = [*map(latest, holder)]
            holder.clear()
            holder.update(members)
