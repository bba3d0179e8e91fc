"""This module reads from a script's source where a draw's size came from, and what loop it is in.

A Python int does not say whether it counts samples or layers, but the expression that gave it often
does. Only names and attributes are looked up here, so nothing of the script is run again.
"""

import ast
import functools
import itertools
import linecache
import re
import traceback
from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from enum import IntEnum
from types import CodeType, FrameType
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from oarlock.parallel.rng.functions import NAMES_OF_DRAWS

_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_SCOPES = (ast.FunctionDef, ast.Lambda, ast.Module)
_NAMES_BATCH_SIZE = re.compile(r"batch|^bsz?$", re.IGNORECASE)
_SIZE_READS = {"len", "size", "new_empty", "new_zeros", "new_ones"}
#: Iterating over the result of one of these goes through the rows of its first operand.
_BY_ROWS = {"enumerate", "reversed", "list", "tuple", "iter", "tqdm"}
_METHODS_BY_ROWS = {"unbind", "tolist", "cpu", "numpy", "detach", "clone"}


class SizeOrigin(IntEnum):
    """A size that is made from several others has the greatest of their origins."""

    FIXED = 0
    #: It was not read from the batch, but equals the number of samples.
    SETTING = 1
    UNKNOWN = 2
    BATCH = 3


class Loop(NamedTuple):
    node: ast.AST
    target: ast.expr
    iterable: ast.expr


class SourcePlace:
    """A place is the expression that a frame is evaluating, with the values of its names.

    Args:
        dim_of: It returns the dim that holds a tensor's samples, -1 if the tensor does not depend
            on the batch, and None if that is unknown.
        is_count: It returns whether a number may be that of the samples.
    """

    def __init__(
        self,
        frame: FrameType,
        dim_of: Callable[[Tensor], int | None],
        is_count: Callable[[int], bool],
    ) -> None:
        self._frame, self._dim_of, self._is_count = frame, dim_of, is_count
        self._path = _path_to(frame.f_code, frame.f_lasti)
        self.loops = _loops_around(frame.f_code, frame.f_lasti)

    def origin_of_size(self, function: str) -> SizeOrigin:
        """Return the origin of the size in this call of a factory, such as `rand`."""
        call = next((x for x in reversed(self._path) if isinstance(x, ast.Call)), None)
        if call is None or _name_of(call.func) != function:
            return SizeOrigin.UNKNOWN
        sizes = [each.value for each in call.keywords if each.arg in ("size", "n")]
        sizes = sizes or (call.args[-1:] if function == "randint" else call.args)
        return max(map(self._origin, sizes), default=SizeOrigin.UNKNOWN)

    def rows_of(self, loop: Loop) -> int | None:
        """Return the length of the batch's tensor whose samples the loop takes one by one."""
        sources = _iterated(loop.iterable)
        indexed = [(self._value(x.value), dim) for x, dim in _indexed_by(loop)]
        if any(
            isinstance(x, nn.Module) for x in (*map(self._value, sources), *(x for x, _ in indexed))
        ):
            return None
        lengths = (self._length_if_of_batch(each) for each in sources)
        if (length := next(filter(None, lengths), None)) or not (count := self._iterations(loop)):
            return length
        is_by_sample = (
            isinstance(x, Tensor) and self._dim_of(x) == dim and x.shape[dim] == count
            for x, dim in indexed
        )
        return count if any(is_by_sample) else None

    def origin_of_iterations(self, loop: Loop) -> SizeOrigin:
        """Return the origin of the number of a loop's iterations."""
        if self.rows_of(loop):
            return SizeOrigin.BATCH
        if count := self._iterations(loop):
            origin = self._origin(_stop_of(loop))
            if origin == SizeOrigin.BATCH and self._is_count(count):
                return origin
            return origin if self._is_count(count) and not self._works(loop) else SizeOrigin.FIXED
        sources = [(each, self._value(each)) for each in _iterated(loop.iterable)]
        if any(isinstance(value, nn.Module) for _, value in sources):
            return SizeOrigin.FIXED
        is_of_samples = any(isinstance(x, ast.Name) and self._lists_samples(v) for x, v in sources)
        return SizeOrigin.BATCH if is_of_samples else SizeOrigin.FIXED

    def _lists_samples(self, value: Any) -> bool:
        if not (isinstance(value, list | tuple | np.ndarray) and np.ndim(value[:0])):
            return False
        # A list of feature maps has the whole batch in each item.
        is_whole = (
            callable(x) or (isinstance(x, Tensor) and x.ndim and self._dim_of(x) in (0, -1))
            for x in value
        )
        return self._is_count(len(value)) and not all(is_whole)

    def _length_if_of_batch(self, node: ast.expr) -> int | None:
        value = self._value(node)
        is_of_batch = isinstance(value, Tensor) and value.ndim and self._dim_of(value) == 0
        return len(value) if is_of_batch else None

    def _iterations(self, loop: Loop) -> int | None:
        """Return the number of iterations of a loop over a `range`."""
        count = self._value(_stop_of(loop))
        return count if type(count) is int else None

    def _works(self, loop: Loop) -> bool:
        """Return whether its body picks a layer or another dim, or computes on the whole batch."""
        if any(dim or isinstance(self._value(x.value), nn.Module) for x, dim in _indexed_by(loop)):
            return True
        operands: list[ast.expr] = []
        for each in ast.walk(loop.node):
            match each:
                case ast.Call(function, args, keywords) if _name_of(function) not in _SIZE_READS:
                    operands += [*args, *(x.value for x in keywords)]
                    operands += [function.value] if isinstance(function, ast.Attribute) else []
                case ast.BinOp(left, _, right) | ast.AugAssign(left, _, right):
                    operands += [left, right]
                case ast.Subscript(owner, ast.Tuple([ast.Slice(None, None) | ast.Constant(), *_])):
                    operands.append(owner)
        values = map(self._value, operands)
        return any(isinstance(x, Tensor) and self._dim_of(x) not in (None, -1) for x in values)

    def _origin(self, node: ast.expr | None, depth: int = 0) -> SizeOrigin:
        match node:
            case ast.Tuple(parts) | ast.List(parts):
                return max((self._origin(x, depth) for x in parts), default=SizeOrigin.FIXED)
            case ast.Starred(inner):
                return self._origin(inner, depth)
            case ast.BinOp(left, _, right):
                return max(self._origin(left, depth), self._origin(right, depth))
        if node and (read := self._read(node)):
            return self._origin_of_read(*read)
        if type(value := self._value(node)) is not int:
            return SizeOrigin.UNKNOWN
        is_count = self._is_count(value)
        if is_count and _NAMES_BATCH_SIZE.search(_name_of(node)):
            return SizeOrigin.BATCH
        if isinstance(node, ast.Name):
            scope = next(x for x in reversed(self._path) if isinstance(x, _SCOPES))
            values = _assigned_to(node.id, scope) if depth < 3 else [None]
            if values or node.id in self._frame.f_code.co_varnames + self._frame.f_code.co_freevars:
                origins = (self._origin(each, depth + 1) for each in values or [None])
                origin = max(origins)
                # The name of the tensor that it was read from may stand for another one by now.
                return origin if is_count or origin < SizeOrigin.UNKNOWN else SizeOrigin.UNKNOWN
        is_one = isinstance(node, ast.Constant) and value == 1
        return SizeOrigin.SETTING if is_count and not is_one else SizeOrigin.FIXED

    def _origin_of_read(self, owner: Any, dims: int | slice) -> SizeOrigin:
        if isinstance(owner, nn.Module):
            return SizeOrigin.FIXED
        if not isinstance(owner, Tensor) or (dim := self._dim_of(owner)) is None:
            return SizeOrigin.BATCH if self._lists_samples(owner) else SizeOrigin.UNKNOWN
        if not (isinstance(dims, slice) or -owner.ndim <= dims < owner.ndim):
            return SizeOrigin.UNKNOWN
        read = range(owner.ndim)[dims] if isinstance(dims, slice) else [dims % owner.ndim]
        return SizeOrigin.BATCH if dim in read else SizeOrigin.FIXED

    def _read(self, node: ast.expr) -> tuple[Any, int | slice] | None:
        """If the expression reads a length or a shape, return of what, and of which dims."""
        match node:
            case ast.Call(ast.Name("len"), [owner]):
                return self._value(owner), 0
            case ast.Attribute(owner, "shape") | ast.Call(ast.Attribute(owner, "size"), [], []):
                return self._value(owner), slice(None)
            case ast.Call(ast.Attribute(owner, "size"), [dim]):
                dims = self._value(dim)
            case ast.Subscript(
                ast.Attribute(owner, "shape") | ast.Call(ast.Attribute(owner, "size")), dim
            ):
                dims = self._value(dim)
            case _:
                return None
        return (self._value(owner), dims) if isinstance(dims, int | slice) else (None, 0)

    def _value(self, node: ast.expr | None) -> Any:
        """Return the value of a constant, a name, an attribute or a size. Otherwise it is None."""
        match node:
            case ast.Constant(value):
                return value
            case ast.UnaryOp(ast.USub(), ast.Constant(int(value))):
                return -value
            case ast.Slice(start, stop, None):
                return slice(self._value(start), self._value(stop))
            case ast.Name(name):
                return self._names.get(name)
            case ast.Attribute(inner, name):
                owner = self._value(inner)
                is_computed = isinstance(getattr(type(owner), name, None), property)
                return None if is_computed else getattr(owner, name, None)
            case ast.Subscript(inner, ast.Constant(str(key))):
                return owner.get(key) if isinstance(owner := self._value(inner), dict) else None
        owner, dim = (node and self._read(node)) or (None, 0)
        if isinstance(owner, Tensor) and isinstance(dim, int) and not owner.is_nested:
            return owner.shape[dim] if -owner.ndim <= dim < owner.ndim else None
        return len(owner) if isinstance(owner, list | tuple) else None

    @functools.cached_property
    def _names(self) -> ChainMap[str, Any]:
        frame, scopes = self._frame, [self._frame.f_locals]
        while frame.f_code.co_name.endswith(("comp>", "expr>")) and frame.f_back:
            scopes.append((frame := frame.f_back).f_locals)
        return ChainMap(*scopes, self._frame.f_globals)


def script_frames() -> Iterator[FrameType]:
    """Yield the callers, innermost first, up to a wrapper. This library's own are left out."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_qualname == "Wrapper.forward":
            return
        module = frame.f_globals.get("__name__", "")
        if not module.startswith(("oarlock.", "torch.overrides", "torch.nn.modules.module")):
            yield frame


def line_of(frames: Sequence[FrameType]) -> str:
    own = (x for x in frames if not x.f_globals.get("__name__", "").startswith("torch."))
    frame = next(own, frames[0] if frames else None)
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else "an unknown line"


def loop_names_a_draw() -> bool:
    """Return whether the loop that called the model names a random function."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_globals.get("__name__", "").startswith(("oarlock.", "torch.")):
            continue
        path = _path_to(frame.f_code, frame.f_lasti)
        if loop := next((x for x in path if isinstance(x, ast.For | ast.While)), None):
            return _names_a_draw(loop)
        if not NAMES_OF_DRAWS.isdisjoint(frame.f_code.co_names):
            return True
    return False


@functools.lru_cache(64)
def _names_a_draw(node: ast.AST) -> bool:
    return any(_name_of(each) in NAMES_OF_DRAWS for each in ast.walk(node))


@functools.lru_cache(64)
def _parsed(source: str) -> ast.AST | None:
    try:
        return ast.parse(source)
    except SyntaxError:  # The file has been edited since it was run.
        return None


@functools.lru_cache(1024)
def _path_to(code: CodeType, offset: int) -> list[ast.AST]:
    """Return the nodes around an instruction, from its function inwards. Without source, none."""
    first, last, start, end = next(itertools.islice(code.co_positions(), offset // 2, None))
    node, path = _parsed("".join(linecache.getlines(code.co_filename))), list[ast.AST]()

    def holds(each: Any) -> bool:
        if not hasattr(each, "lineno"):
            return any(map(holds, ast.iter_child_nodes(each)))
        span = (each.lineno, each.col_offset), (each.end_lineno, each.end_col_offset)
        return bool(span[0] <= (first, start) and (last, end) <= span[1])

    while node and None not in (first, last, start, end):
        path = [node] if isinstance(node, _SCOPES) else [*path, node]
        node = next(filter(holds, ast.iter_child_nodes(node)), None)
    return path


@functools.lru_cache(1024)
def _loops_around(code: CodeType, offset: int) -> list[Loop]:
    path, loops = _path_to(code, offset), []
    for node in path:
        heads = node.generators if isinstance(node, _COMPREHENSIONS) else [node]
        for each in heads:
            if isinstance(each, ast.For | ast.comprehension) and each.iter not in path:
                loops.append(Loop(node, each.target, each.iter))
    return loops


def _name_of(node: ast.AST | None) -> str:
    return node.attr if isinstance(node, ast.Attribute) else getattr(node, "id", "")


def _stop_of(loop: Loop) -> ast.expr | None:
    match loop.iterable:
        case ast.Call(ast.Name("range"), [stop] | [ast.Constant(0), stop]):
            return stop
    return None


def _iterated(node: ast.expr) -> list[ast.expr]:
    """Return the expressions whose rows a loop over this one goes through."""
    match node:
        case ast.Call(ast.Name("zip"), parts):
            return [x for each in parts for x in _iterated(each)]
        case ast.Call(ast.Name(name), [inner, *_]) if name in _BY_ROWS:
            return _iterated(inner)
        case ast.Call(ast.Attribute(ast.Name("torch"), "unbind"), [inner], []):
            return _iterated(inner)
        case ast.Call(ast.Attribute(inner, "split"), [ast.Constant(1)], []):
            return _iterated(inner)
        case ast.Call(ast.Attribute(inner, name), [] | [ast.Constant(0)], []):
            return _iterated(inner) if name in _METHODS_BY_ROWS else []
    return [node]


@functools.lru_cache(256)
def _indexed_by(loop: Loop) -> list[tuple[ast.Subscript, int]]:
    """Return each subscript in the loop that has its variable as an index, with that dim."""
    found = []
    for each in (x for x in ast.walk(loop.node) if isinstance(x, ast.Subscript)):
        index = each.slice.elts if isinstance(each.slice, ast.Tuple) else [each.slice]
        for dim, part in enumerate(index):
            start = part.lower if isinstance(part, ast.Slice) else part
            if isinstance(start, ast.Name) and start.id == _name_of(loop.target):
                found.append((each, dim))
    return found


@functools.lru_cache(256)
def _assigned_to(name: str, scope: ast.AST) -> list[ast.expr | None]:
    """Return the expressions that a scope assigns to a name, with None for any other binding."""
    plain = {x.targets[0]: x.value for x in ast.walk(scope) if isinstance(x, ast.Assign)}
    names = (x for x in ast.walk(scope) if isinstance(x, ast.Name) and x.id == name)
    is_parameter = any(isinstance(x, ast.arg) and x.arg == name for x in ast.walk(scope))
    return [plain.get(x) for x in names if isinstance(x.ctx, ast.Store)] + [None] * is_parameter
