"""What old programs import from `paddle.fluid.executor`."""

from oarlock.engine.static.executor import Executor
from oarlock.program.static.scope import global_scope, scope_guard

__all__ = ["Executor", "global_scope", "scope_guard"]
