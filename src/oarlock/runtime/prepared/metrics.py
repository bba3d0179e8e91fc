"""A metric of torchmetrics sees the whole batch under `prepare`, and must not add up the ranks'.

It would whenever a process group exists. Only a setting of each metric stops that, and a script may
make one anywhere. So their class gains a property for that setting, and loses nothing.
"""

import sys
from collections.abc import Callable, Sized
from typing import Any

_SETTING = "distributed_available_fn"


def keep_metrics_local(models: Sized) -> None:
    """While there are `models`, a metric acts as in one process, unless it was told otherwise."""
    module = sys.modules.get("torchmetrics.metric")
    if module is None or _SETTING in vars(module.Metric):
        return

    def get(metric: Any) -> Callable[[], bool]:
        own: Callable[[], bool] = vars(metric)[_SETTING]
        return bool if models and own is module.jit_distributed_available else own

    def put(metric: Any, value: Callable[[], bool]) -> None:
        vars(metric)[_SETTING] = value

    setattr(module.Metric, _SETTING, property(get, put))
