"""This module has what Paddle's scripts import from `paddle.fluid.compiler`."""

from oarlock.compat.executor.compiled import BuildStrategy, CompiledProgram, ExecutionStrategy

__all__ = ["BuildStrategy", "CompiledProgram", "ExecutionStrategy"]
