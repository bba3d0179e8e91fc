"""A cheaper way to the same numbers, for what fluid's programs habitually write."""

from typing import Any

from oarlock.program.program import Program


def pooling_before_relu(program: Program) -> Program:
    """A maximum and a ReLU commute, and after the pool there are fewer elements."""
    for pool in [each for each in program.calls() if each.kwargs.get("pool_type") == "max"]:
        relu: Any = pool.kwargs["input"]
        is_pair = (relu.meta.get("op"), pool.meta["op"]) == ("relu", "pool2d")
        if is_pair and len(relu.users) == 1 and "x" in relu.kwargs:
            pool.update_kwarg("input", relu.kwargs["x"])
            pool.replace_all_uses_with(relu)
            pool.append(relu)
            relu.update_kwarg("x", pool)
    program.reread_outputs()
    return program
