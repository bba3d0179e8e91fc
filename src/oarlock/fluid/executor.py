"""This module has what Paddle's scripts import from `paddle.fluid.executor`."""

from oarlock.compat.executor.executor import Executor
from oarlock.compat.executor.trainers.progress import FetchHandler
from oarlock.compat.graph.scope import global_scope, scope_guard

__all__ = ["Executor", "FetchHandler", "global_scope", "scope_guard"]
