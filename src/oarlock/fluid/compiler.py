"""What old programs import from `paddle.fluid.compiler`."""

from oarlock.engine.static.compiled import BuildStrategy, CompiledProgram, ExecutionStrategy

__all__ = ["BuildStrategy", "CompiledProgram", "ExecutionStrategy"]
