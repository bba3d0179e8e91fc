"""A metric of torchmetrics sees the whole batch here, so it must not add up the ranks' states.

It would do so whenever a process group exists, and only each metric's own setting stops that. A
script may keep its metrics anywhere, so they are found by what that setting refers to.
"""

import functools
import gc
import sys
from collections.abc import Callable
from typing import Any

from torchmetrics.metric import jit_distributed_available

from oarlock.integrations.lightning.values import whole

_SETTING = "distributed_available_fn"
_references_after_search = 0


def adopt_metrics() -> None:
    """Make every metric in this process act as in a job of one. It is free if none is new."""
    global _references_after_search
    if sys.getrefcount(jit_distributed_available) == _references_after_search:
        return
    for holder in gc.get_referrers(jit_distributed_available):
        attributes = holder if type(holder) is dict else getattr(holder, "__dict__", {})
        if attributes.get(_SETTING) is jit_distributed_available:
            attributes[_SETTING] = bool  # which returns False, and unpickles without oarlock
            attributes["update"] = _on_whole_tensors(attributes["update"])
    _references_after_search = sys.getrefcount(jit_distributed_available)


def _on_whole_tensors(update: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(update)
    def update_with_whole_tensors(*args: Any, **kwargs: Any) -> None:
        update(*whole(args), **whole(kwargs))

    return update_with_whole_tensors
