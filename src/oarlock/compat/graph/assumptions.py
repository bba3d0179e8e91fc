"""Python that compares a free size gets the likely answer, which each run then checks."""

import operator
from collections.abc import Iterator
from typing import Any

from oarlock.base.errors import UsageError
from oarlock.compat.graph import shapes
from oarlock.compat.graph.appending import kernel
from oarlock.compat.graph.building import building_in, current_block
from oarlock.compat.graph.free_size import FreeSize
from oarlock.compat.graph.record import record
from oarlock.compat.graph.tracer import marking
from oarlock.compat.graph.variable import Variable

_RELATIONS = {
    "==": operator.eq,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
#: A size is assumed to be this: above the 1 of `max(n, 1)`, and within `assert n <= longest`.
_SMALL = 2


def assumed(comparison: FreeSize) -> bool:
    left, right = comparison.args
    if _spelling(left) == _spelling(right):
        return bool(comparison.function(0, 0))
    if comparison.function is not operator.eq:
        answer = shapes.value_at(comparison, _SMALL)
    else:
        answer = isinstance(right, FreeSize) or all(
            shapes.value_at(comparison, each) for each in shapes.TRIAL_SIZES
        )
    variables = [*_variables_in(comparison)]
    for block in (current_block(), *(each.block for each in variables)):
        if all(block.find(x.name) is x for x in variables):
            sign = next(k for k, x in _RELATIONS.items() if x is comparison.function)
            arguments = {"left": left, "relation": sign, "right": right, "answer": answer}
            with building_in(block), marking(is_assumption=True):
                record(check_size, (), arguments, [])
            break
    return bool(answer)


@kernel
def check_size(left: Any, relation: str, right: Any, answer: bool) -> None:
    if _RELATIONS[relation](left, right) != answer:
        raise UsageError(
            f"Python compared a free size there, and the program was built for the answer "
            f"{answer}. In this run it is {left} {relation} {right}. Fix that axis in "
            "data(), or branch with cond on layers.shape."
        )


def _spelling(size: Any) -> Any:
    if isinstance(size, FreeSize):
        return size.function, *map(_spelling, size.args)
    return (size.block, size.name) if isinstance(size, Variable) else size


def _variables_in(size: Any) -> Iterator[Variable]:
    if isinstance(size, Variable):
        yield size
    for each in size.args if isinstance(size, FreeSize) else ():
        yield from _variables_in(each)
