"""These layers are branches and loops.

Their functions are traced once, and gradients follow what really ran.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from oarlock.base.errors import ArgumentError, ArgumentTypeError
from oarlock.base.mode import in_dynamic_mode
from oarlock.compat.graph import names
from oarlock.compat.graph.appending import kernel, overwrite, own
from oarlock.compat.graph.block import Block
from oarlock.compat.graph.building import current_block
from oarlock.compat.graph.free_size import FREE
from oarlock.compat.graph.record import record
from oarlock.compat.graph.state import type_of, with_lod, with_lod_of
from oarlock.compat.graph.subgraphs import effects_in, run_block
from oarlock.compat.graph.variable import Value, Variable
from oarlock.compat.layers.creation import assign
from oarlock.graph._torch import pytree
from oarlock.graph.program import TensorType

__all__ = ["case", "cond", "switch_case", "while_loop"]

Branch = Callable[[], Any] | None


@kernel
def _cond(
    pred: Tensor, blocks: list[Block], given: dict[str, Any], written: list[str]
) -> list[Any]:
    results, updates = run_block(blocks[0 if pred else 1], given)
    return [*results, *(updates.get(name, given.get(name)) for name in written)]


@kernel
def _while(
    values: list[Tensor], blocks: list[Block], given: dict[str, Any], written: list[str]
) -> Any:
    def run(block: Block) -> list[Any]:
        results, updates = run_block(block, given | dict(zip(block.arguments, values, strict=True)))
        given.update(updates)
        return results

    given = dict(given)
    while run(blocks[0])[0]:
        values = run(blocks[1])
    return [*values, *(given[name] for name in written)]


def cond(pred: Value, true_fn: Branch = None, false_fn: Branch = None, name: Any = None) -> Any:
    """Return what `true_fn()` or `false_fn()` returns. Both must return the same structure."""
    if not all(each is None or callable(each) for each in (true_fn, false_fn)):
        raise ArgumentTypeError("A branch is a function, such as `lambda: x`, and not its result.")
    true_fn, false_fn = true_fn or type(None), false_fn or type(None)
    if not isinstance(pred, Variable):
        return true_fn() if pred else false_fn()
    _check_condition(pred)
    (yes, ours, spec), (no, theirs, other_spec) = _traced(true_fn), _traced(false_fn)
    if spec != other_spec or [x is None for x in ours] != [x is None for x in theirs]:
        raise ArgumentError("The branches of a cond must return the same structure.")
    pairs = [(x, y) for x, y in zip(ours, theirs, strict=True) if x is not None]
    sequences = [pair for pair in pairs if all(each.lod for each in pair)]
    for side, block in enumerate((yes, no)):
        block.results = [x[side].name for x in pairs] + [x[side].lod for x in sequences]
    types = [*(_common_type(*map(type_of, pair)) for pair in pairs), *[None] * len(sequences)]
    results = _call(_cond, {"pred": pred}, [yes, no], types)
    lods = iter(results[len(pairs) :])
    for result, pair in zip(results, pairs, strict=False):
        if all(each.lod for each in pair):
            with_lod(result, next(lods), pair[0].lod_level)
    return _refilled(ours, results, spec)


def while_loop(
    cond: Callable[..., Value],
    body: Callable[..., Any],
    loop_vars: Sequence[Any],
    is_test: bool = False,
    name: str | None = None,
) -> list[Any]:
    """Replace `loop_vars` by `body(*loop_vars)` while `cond(*loop_vars)` holds, and return their
    last values.
    """
    if not isinstance(loop_vars, list | tuple) or not loop_vars:
        raise ArgumentTypeError("loop_vars must be a list, and not an empty one.")

    def step(*values: Any) -> list[Any]:
        return list(new) if isinstance(new := body(*values), list | tuple) else [new]

    if in_dynamic_mode():
        while cond(*loop_vars):
            loop_vars = step(*loop_vars)
        return list(loop_vars)
    leaves, spec = pytree.tree_flatten(list(loop_vars))
    before = [each if isinstance(each, Variable) else assign(each) for each in leaves]
    types = [*map(type_of, before)]
    while True:  # a body that changes a size is traced again, with that axis free
        block, after, new_spec = _traced(step, [*zip(before, types, strict=True)], spec)
        if new_spec != spec:
            raise ArgumentError("The body of a while_loop must return the structure of loop_vars.")
        if types == (types := [*map(_common_type, types, map(type_of, after))]):
            break
    test, (holds, *more), _ = _traced(cond, [*zip(before, types, strict=True)], spec)
    _check_condition(None if more else holds)
    test.results, block.results = [holds.name], [each.name for each in after]
    results = _call(_while, {"values": before}, [test, block], types)
    return _refilled(before, [*map(with_lod_of, before, results)], spec)  # type: ignore[no-any-return]


def case(
    pred_fn_pairs: Sequence[tuple[Value, Branch]], default: Branch = None, name: Any = None
) -> Any:
    """Run the first branch whose condition holds.

    If none does, run `default`, or else the last branch.
    """
    pairs = list(pred_fn_pairs)
    if not (pairs or default):
        raise ArgumentError("case needs at least one branch.")
    chosen = default or pairs.pop()[1]
    for pred, branch in reversed(pairs):
        chosen = functools.partial(cond, pred, branch, chosen)
    return chosen()  # type: ignore[misc]


def switch_case(
    branch_index: Value, branch_fns: Any, default: Branch = None, name: Any = None
) -> Any:
    """Run the branch with that index.

    If there is none, run `default`, or else the branch with the largest index.

    `branch_fns` is a dict, a list of pairs, or a list of functions.
    """
    listed = branch_fns.items() if isinstance(branch_fns, Mapping) else branch_fns
    pairs = [(index, x) if callable(x) else x for index, x in enumerate(listed)]
    if len(branches := dict(pairs)) < len(pairs):
        raise ArgumentError("Two branches of a switch_case have the same index.")
    return case([(branch_index == index, branches[index]) for index in sorted(branches)], default)


def _traced(
    function: Callable[..., Any], like: Sequence[tuple[Variable, TensorType]] = (), spec: Any = None
) -> tuple[Block, list[Any], Any]:
    """Trace a function into a new block.

    Return the block, and the leaves and structure of the result.
    """
    outer = current_block()
    block = outer.program.current = Block(outer.program, outer)
    try:
        taken = [with_lod_of(x, _argument(block, type)) for x, type in like]
        leaves, spec = pytree.tree_flatten(
            function(*pytree.tree_unflatten(taken, spec) if like else ())
        )
        returned = [
            x if x is None else own(x if isinstance(x, Variable) else assign(x)) for x in leaves
        ]
        return block, returned, spec
    finally:
        outer.program.current = outer


def _argument(block: Block, type: TensorType) -> Variable:
    block.arguments.append(name := names.generate(f"block_{block.idx}.argument"))
    return block.declare(Variable(block, name, type))


def _call(function: Any, arguments: dict[str, Any], blocks: list[Block], types: list[Any]) -> Any:
    """Record a call of blocks, which get the outer variables that they read, and return those that
    they write.
    """
    outer = current_block()
    written = list(dict.fromkeys(name for each in blocks for name in each.written()))
    for block in blocks:
        for name in block.results:
            block.read(name)
    used = [name for each in blocks for name in each.body.inputs if name not in each.arguments]
    variables: dict[str, Any] = {name: outer.find(name) for name in (*used, *written)}
    given = {name: x for name, x in variables.items() if name in used or outer.has_value(name)}
    arguments |= {"blocks": blocks, "given": given, "written": written}
    types_written = [variables[name].tensor_type for name in written]
    results = record(
        function, (), arguments, types + types_written, effect=any(map(effects_in, blocks))
    )
    for name, new in zip(written, results[len(types) :], strict=True):
        overwrite(variables[name], new)
    return results[: len(types)]


def _refilled(leaves: list[Any], results: list[Variable], spec: Any) -> Any:
    fresh = iter(results)
    return pytree.tree_unflatten([None if each is None else next(fresh) for each in leaves], spec)


def _check_condition(pred: Any) -> None:
    if not isinstance(pred, Variable) or abs(type_of(pred).numel) != 1:
        raise ArgumentError(f"A condition is a variable with one element, not {pred}.")


def _common_type(ours: TensorType, theirs: TensorType) -> TensorType:
    if ours.dtype is not theirs.dtype:
        raise ArgumentError(f"A result is {ours} one way, and {theirs} the other. Cast one.")
    if len(ours.shape) != len(theirs.shape):
        if ours.numel == theirs.numel == 1:  # older Paddle has no 0-d tensors
            return ours
        raise ArgumentError(f"A result is {ours} one way, and {theirs} the other. Reshape one.")
    sizes = zip(ours.shape, theirs.shape, strict=True)
    return TensorType(tuple(x if x == y else FREE for x, y in sizes), ours.dtype)
