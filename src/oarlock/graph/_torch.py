"""This package's use of PyTorch's private interfaces. Tried on 2.11 and 2.13."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from oarlock.graph.sizes import Ratio, Size, Sizes, terms_of


class ShapeEnvironment:
    """PyTorch's symbolic shapes, which note each assumption that the model makes about a size."""

    def __init__(self, symbols: Sequence[Size]) -> None:
        # Late: they take half a second to load, and fixed shapes do without.
        from torch._dynamo.source import ConstantSource
        from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

        self.env = ShapeEnv(allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False)
        #: By name.
        self.symints: dict[str, Any] = {}
        for each in symbols:
            source, value = ConstantSource(repr(each)), int(each)
            symbol = self.env.create_symbol(value, source, DimDynamic.DYNAMIC)
            self.symints[repr(each)] = self.env.create_symintnode(symbol, hint=value, source=source)

    def simplified(self, size: int) -> int:
        """The number or the other symbol that the step has found a symbol to be, if any."""
        if not isinstance(size, Size):
            return size
        now: int = lowered(self.symints[repr(size)])
        return now if not isinstance(now, Size) or repr(now) in self.symints else size

    def assumptions(self) -> Callable[[Sizes], bool]:
        """Tells whether all that has been assumed holds at other sizes."""
        from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP

        names = list(self.symints)
        source = self.env.produce_guards_expression([*self.symints.values()], ignore_static=False)
        code = compile(source or "True", "<oarlock shape guards>", "eval")
        return lambda sizes: bool(
            eval(code, SYMPY_INTERP, {"L": {f"t{i}": sizes[x] for i, x in enumerate(names)}})
        )


def lowered(value: Any) -> Any:
    """An argument or a shape, with our symbolic numbers in place of PyTorch's."""
    if isinstance(value, list | tuple):
        return [*map(lowered, value)] if isinstance(value, list) else tuple(map(lowered, value))
    if isinstance(value, torch.SymBool):
        return bool(value)
    if not isinstance(value, torch.SymInt | torch.SymFloat):
        return value
    node = value.node
    symbols = ((x, node.shape_env.var_to_sources[x][0].source_name) for x in node.expr.free_symbols)
    return _lowered(node.expr, frozenset(symbols), node.hint)


@functools.lru_cache(maxsize=4096, typed=True)
def _lowered(expression: Any, names: frozenset[tuple[Any, str]], value: Any) -> Any:
    """A size becomes one product, so that dividing it by one of its factors is seen to be exact."""
    import sympy  # type: ignore[import-untyped]
    from torch.utils._sympy.printers import PythonPrinter

    if not names:
        return value
    renamed = {old: sympy.Symbol(name, integer=True, positive=True) for old, name in names}
    expression, text = expression.xreplace(renamed), PythonPrinter().doprint
    if isinstance(value, float):
        return Ratio(f"({text(expression)})", value)
    powers = [each.as_base_exp() for each in sympy.Mul.make_args(sympy.factor(expression))]
    if not all(n.is_Integer and n > 0 and (x.is_Integer or not x.is_number) for x, n in powers):
        powers = [(expression, 1)]
    factors = []
    for base, exponent in powers:
        source = text(base) if base.is_Symbol else f"({text(base)})"
        factors += [int(base) if base.is_Integer else Size.opaque(source, 1)] * int(exponent)
    size = Size(value)
    size.terms = terms_of(math.prod(factors))
    return size


def global_hooks() -> list[Any]:
    """The tables of the hooks that a call of any module runs."""
    kinds = "forward_pre", "forward", "backward_pre", "backward"
    return [getattr(nn.modules.module, f"_global_{kind}_hooks") for kind in kinds]


def have_hooks(tensors: Sequence[Tensor]) -> bool:
    """Whether any has one. It loops in C."""
    tables = ("_backward_hooks", "_post_accumulate_grad_hooks")
    return any(any(map(operator.attrgetter(name), tensors)) for name in tables)


def count_hooks(tensor: Tensor) -> int:
    return len(tensor._backward_hooks or ()) + len(tensor._post_accumulate_grad_hooks or ())


def is_fake(value: Any) -> bool:
    return isinstance(value, torch._subclasses.FakeTensor)


def holds_fakes(value: Any) -> bool:
    return any(map(is_fake, torch.utils._pytree.tree_leaves(value)))
