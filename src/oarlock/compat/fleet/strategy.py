"""This module has `DistributedStrategy`, which chooses how trainers work with their servers."""

from collections.abc import Mapping
from typing import Any

from oarlock.base.errors import ArgumentError, ArgumentTypeError, unknown_name
from oarlock.sparse.servers.connection import SyncMode

_SETTINGS = ("a_sync", "a_sync_configs")
_TO_STATIC = "to_static, with a Strategy"
#: These are Paddle's settings for jobs without servers, each with what does its work here.
_COLLECTIVE = {
    "amp": _TO_STATIC,
    "find_unused_parameters": "DataParallel(model, find_unused_parameters=True)",
    "gradient_merge": _TO_STATIC,
    "hybrid_configs": _TO_STATIC,
    "pipeline": _TO_STATIC,
    "recompute": _TO_STATIC,
    "sharding": _TO_STATIC,
    "tensor_parallel": _TO_STATIC,
}
#: These settings tune Paddle's queues and threads.
_WITHOUT_EFFECT = (
    "independent_recv_thread",
    "launch_barrier",
    "max_merge_var_num",
    "min_send_grad_num_before_recv",
    "runtime_split_send_recv",
    "send_queue_size",
    "send_wait_times",
    "thread_pool_size",
)


class DistributedStrategy:
    """A strategy says how trainers work with their servers.

    By default they step together, like one process.

    With `a_sync = True` each steps when it is ready. With `a_sync_configs = {"k_steps": k}` as
    well, each trains alone for k steps, and then exchanges differences (geo).
    """

    def __init__(self) -> None:
        self.a_sync: bool = False
        self.a_sync_configs: Mapping[str, Any] = {"k_steps": 0}

    def __setattr__(self, name: str, value: Any) -> None:
        if instead := _COLLECTIVE.get(name) or _COLLECTIVE.get(name.removesuffix("_configs")):
            raise ArgumentError(
                f"DistributedStrategy is only for parameter servers. For {name}, use {instead}."
            )
        if name not in _SETTINGS:
            raise unknown_name("setting of DistributedStrategy:", name, _SETTINGS)
        if not isinstance(value, kind := bool if name == "a_sync" else Mapping):
            raise ArgumentTypeError(f"{name} is a {'bool' if kind is bool else 'dict'}: {value!r}")
        if isinstance(value, Mapping):
            _local_steps(value)
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        return f"DistributedStrategy(a_sync={self.a_sync}, a_sync_configs={self.a_sync_configs})"


def mode_of(strategy: DistributedStrategy) -> SyncMode:
    if not isinstance(strategy, DistributedStrategy):
        raise ArgumentTypeError(f"Expected a DistributedStrategy, not {strategy!r}.")
    if (steps := _local_steps(strategy.a_sync_configs)) and not strategy.a_sync:
        raise ArgumentError(f"k_steps is {steps}, which needs a_sync = True.")
    return SyncMode(strategy.a_sync, steps)


def _local_steps(configs: Mapping[str, Any]) -> int:
    if unknown := [each for each in configs if each not in ("k_steps", *_WITHOUT_EFFECT)]:
        raise unknown_name("key of a_sync_configs:", unknown[0], ("k_steps", *_WITHOUT_EFFECT))
    if type(steps := configs.get("k_steps", 0)) is not int:
        raise ArgumentTypeError(f"k_steps is an int, not {steps!r}.")
    return max(steps, 0)
