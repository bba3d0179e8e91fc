"""What old programs import from `paddle.fluid.executor`."""

from oarlock.engine.static.executor import Executor
from oarlock.engine.trainers.progress import FetchHandler
from oarlock.program.static.scope import global_scope, scope_guard

__all__ = ["Executor", "FetchHandler", "global_scope", "scope_guard"]
