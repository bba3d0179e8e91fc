"""This module writes a region's body as a C function, and says what that function is passed."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import fx

from oarlock.graph.fusion.formulas import Formula, Total, formula_for
from oarlock.graph.fusion.rows import (
    Shape,
    columns_taken,
    is_contiguous_clone,
    width_of,
)
from oarlock.graph.fusion.writer import SCALAR, RowWriter, Term
from oarlock.graph.program import Program, Value, meta_of, origin_of, result_types, type_of
from oarlock.graph.sizes import is_symbolic

aten = torch.ops.aten

#: Each dtype has a C type of this name in `functions.h`, which also converts it to and from float.
C_TYPES = {
    torch.float32: "float32",
    torch.bfloat16: "bfloat16",
    torch.bool: "boolean",
    torch.int64: "int64",
}
#: PyTorch uses these arguments as they are. It rounds other scalars to the tensors' dtype first.
_UNROUNDED = ("negative_slope", "beta", "threshold", "eps", "ignore_index", "min_val", "max_val")
_SCALING = (aten.mul.Tensor, aten.div.Tensor)


class KernelInput(NamedTuple):
    """A kernel reads one of the region's tensors, broadcast to the rows of a call."""

    tensor: int
    shape: Shape
    #: The tensor lacks the last dim.
    is_per_row: bool


class KernelOutput(NamedTuple):
    #: The kernel writes rows of this shape. A total is written to the same place from every row.
    shape: Shape
    is_total: bool
    #: The result is contiguous, with the dims of `shape` in this order.
    order: tuple[int, ...] | None
    #: Or else it is laid out as the first of these tensors that is not expanded, as in PyTorch.
    leaders: tuple[int, ...]


@dataclass(frozen=True)
class RowKernel:
    #: This is the body of a `row_function`, as `driver.h` declares that.
    source: str
    #: The function is passed a row of each input, and then of each output.
    inputs: list[KernelInput]
    outputs: list[KernelOutput]
    widths: list[int]
    #: Each is a number, or the input of the body that holds one.
    numbers: list[Any]
    buffers: int
    #: All calls are pointwise and of one shape, so that any run of elements can serve as a row.
    is_flat: bool


def kernel_of(body: Program) -> RowKernel:
    return _KernelWriter(body).run()


class _KernelWriter:
    def __init__(self, body: Program) -> None:
        self.writer, self._body = RowWriter(), body
        self._index = {node: index for index, node in enumerate(body.inputs.values())}
        self._formulas = {x: formula for x in body.calls() if (formula := formula_for(x))}
        frames = {each.frame for each in self._formulas.values()}
        views = {each.target for each in body.calls() if each not in self._formulas}
        are_pointwise = all(each.is_pointwise for each in self._formulas.values())
        self._is_flat = are_pointwise and not views and len(frames) == 1
        #: Offsets into a row are constants, and then its width might as well be one.
        self._has_offsets = any(
            each.target in (aten.slice.Tensor, aten.cat.default, aten.slice_backward.default)
            for each in body.calls()
        )
        self._inputs: dict[KernelInput, Term] = {}
        self._widths: list[int] = []
        self._numbers: list[Any] = []
        self._declarations: list[str] = []
        self._terms: dict[Value, Any] = {}
        self._leaders: dict[fx.Node, tuple[int, ...]] = {x: (i,) for x, i in self._index.items()}

    def run(self) -> RowKernel:
        for node in self._body.calls():
            if formula := self._formulas.get(node):
                self._write(node, formula)
            else:
                self._terms[node, 0] = self._view(node)
        outputs = [self._store(i, x) for i, x in enumerate(self._body.outputs.results)]
        source = "\n".join([*self._declarations, *self.writer.lines()])
        passed = [*self._inputs], outputs, self._widths, self._numbers
        return RowKernel(source, *passed, self.writer.buffers, self._is_flat)

    def width(self, size: int) -> str:
        if size == 1 and not self._is_flat:
            return SCALAR
        if size not in self._widths:
            index = len(self._widths)
            self._declarations.append(f"const int n{index} = widths[{index}];")
            self._widths.append(size)
        is_constant = self._has_offsets and not is_symbolic(size)
        return str(size) if is_constant else f"n{self._widths.index(size)}"

    def rounded(self, term: Term, dtype: torch.dtype) -> Term:
        if dtype is torch.float32:
            return term
        return self.writer.map(f"rounded_to_{C_TYPES[dtype]}({{0}})", term)

    def term(self, argument: Any, frame: Shape, is_per_row: bool) -> Term:
        if not _is_tensor(argument):
            self._numbers.append(argument)
            return self.writer.map(f"numbers[{len(self._numbers) - 1}]")
        if argument.op != "placeholder":
            return self._terms[origin_of(argument)]  # type: ignore[no-any-return]
        shape, dtype = type_of(argument)
        is_scalar = (
            is_per_row or (type_of(argument).numel if self._is_flat else width_of(shape)) == 1
        )
        size = 1 if is_scalar else width_of(frame if self._is_flat else shape)
        read = KernelInput(self._index[argument], (*frame[:-1], size), is_per_row)
        if read not in self._inputs:
            row = self._declare(len(self._inputs), f"const {C_TYPES[dtype]}")
            load = f"from_{C_TYPES[dtype]}({row}[{0 if is_scalar else 'j'}])"
            self._inputs[read] = (
                self.writer.map(load) if is_scalar else Term(load, self.width(size))
            )
        return self._inputs[read]

    def _write(self, node: fx.Node, formula: Formula) -> None:
        self._leaders[node] = self._leaders_of(node, formula)
        results = formula.write(_WrittenCall(self, node, formula))
        dtypes = {type_of(each).dtype for each in node.all_input_nodes if _is_tensor(each)}
        for index, (result, type) in enumerate(zip(results, result_types(node), strict=True)):
            if type and isinstance(result, Term):
                if dtypes == {type.dtype} == {torch.bfloat16}:
                    result = self.writer.map("nearest_bfloat16({0})", result)
                else:
                    result = self.rounded(result, type.dtype)
            self._terms[node, index] = result

    def _declare(self, index: int, c_type: str) -> str:
        self._declarations.append(f"{c_type} *x{index} = rows[{index}];")
        return f"x{index}"

    def _view(self, node: fx.Node) -> Term:
        source = node.all_input_nodes[0]
        term: Term = self._terms[origin_of(source)]
        if node.target is not aten.slice.Tensor:
            return term
        return self.writer.part(term, columns_taken(node, type_of(source).shape))  # type: ignore[arg-type]

    def _store(self, index: int, value: fx.Node) -> KernelOutput:
        (node, position), (shape, dtype) = origin_of(value), type_of(value)
        result, formula = self._terms[node, position], self._formulas[node]
        is_total, frame = isinstance(result, Total), formula.frame
        row = self._declare(len(self._inputs) + index, "float" if is_total else C_TYPES[dtype])
        if is_total:
            shape = (*frame[:-1], type_of(value).numel)
            self.writer.assign(f"{row}[j] += {{}}", result.term, self.width(shape[-1]))
            return KernelOutput(shape, True, None, ())
        shape = (*frame[:-1], 1) if position in formula.final else shape or (1,)
        self.writer.assign(f"{row}[j] = to_{C_TYPES[dtype]}({{}})", result, self.width(shape[-1]))
        source = node.all_input_nodes[0]
        if source.target is aten.permute.default:
            given: Any = source.kwargs
            return KernelOutput(type_of(given["self"]).shape, False, (*given["dims"],), ())
        leaders = self._leaders.get(value, ())
        return KernelOutput(shape, False, None if leaders else (*range(len(shape)),), leaders)

    def _leaders_of(self, node: fx.Node, formula: Formula) -> tuple[int, ...]:
        """A pointwise result takes its layout from its first operand that is of its shape."""
        found: dict[int, None] = {}
        if formula.is_pointwise and formula.frame and not is_contiguous_clone(node):
            alike = (x for x in node.all_input_nodes if _is_tensor(x))
            for each in (x for x in alike if type_of(x).shape == formula.frame):
                if not self._leaders.get(each):
                    break
                found |= dict.fromkeys(self._leaders[each])
        return (*found,)


class _WrittenCall:
    """This implements `RowCall`."""

    def __init__(self, kernel: _KernelWriter, node: fx.Node, formula: Formula) -> None:
        self.writer, self.width = kernel.writer, kernel.width(width_of(formula.frame))
        self._kernel, self._node, self._frame = kernel, node, formula.frame

    def __getitem__(self, name: str) -> Term:
        argument: Any = self._node.kwargs[name]
        term, node = self.term(argument), self._node
        if name in _UNROUNDED or (name == "other" and node.target in _SCALING):
            return term
        dtype = _common_dtype(node)
        is_rounded = _is_tensor(argument) and type_of(argument).dtype in (dtype, torch.bool)
        return (
            term if is_rounded or dtype is not torch.bfloat16 else self._kernel.rounded(term, dtype)
        )

    def term(self, argument: Any, is_per_row: bool = False) -> Term:
        return self._kernel.term(argument, self._frame, is_per_row)


def _is_tensor(argument: Any) -> bool:
    return isinstance(argument, fx.Node) and meta_of(argument).type is not None


def _common_dtype(node: fx.Node) -> torch.dtype | None:
    """Return the dtype to which PyTorch casts a call's operands, if it casts them."""
    if isinstance(meta_of(node).type, list) or node.target is aten._to_copy.default:
        return None
    if type_of(node).dtype is not torch.bool:
        return type_of(node).dtype
    types = [type_of(each) for each in node.all_input_nodes if _is_tensor(each)]
    floats = [each for each in types if each.dtype.is_floating_point]
    deciding = [each.dtype for each in [x for x in floats if x.shape] or floats]
    return torch.bfloat16 if {*deciding} == {torch.bfloat16} else None
