"""This module turns ATen's random operators into the draws of `philox`, and numbers those draws.

Captured steps, eager steps and distributed tensors all go through it, and so get the same values.
Sizes may be symbolic here, so nothing turns one into an `int`.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol

import torch
from torch import Tensor

from oarlock.base.random import draw_seed
from oarlock.graph import _torch
from oarlock.graph.codegen import split_arguments
from oarlock.graph.kernels import philox
from oarlock.graph.program import name_of

aten = torch.ops.aten

_Distribution = Callable[..., Any]
#: Some of ATen's random operators have such a result, whatever their operand's strides.
_BY_ROWS = torch.contiguous_format


class DrawFunction(Protocol):
    def __call__(self, kernel: Any, like: Tensor, /, **parameters: Any) -> Tensor:
        """Make the next draw, with the type, the strides and the placements of `like`."""


class StepDraws:
    """This gives keys to the draws of a step, at whose start the default generator got `seed`."""

    def __init__(self, seed: int) -> None:
        self._seed, self._count = seed, 0
        #: A draw is numbered under the default generator's next value. So it gets the same number
        #: again if that generator is rewound, as checkpointing and `fork_rng` do.
        self._numbers: dict[int, int] = {}

    def __len__(self) -> int:
        return self._count

    @property
    def is_reseeded(self) -> bool:
        """A model that sets a seed of its own is owed the values that PyTorch gives for it."""
        return torch.initial_seed() != self._seed

    def next_key(self) -> tuple[int, int]:
        """Return the seed and the number of the next draw."""
        self._count, token = self._count + 1, draw_seed()
        if self.is_reseeded:
            return token, 0
        return self._seed, self._numbers.setdefault(token, len(self._numbers))

    @contextlib.contextmanager
    def seeding(self, device: torch.device, part: int | None = None) -> Iterator[None]:
        """Seed PyTorch's generators for one operator: for its whole result, or for that part."""
        if self.is_reseeded and part is None:
            self._count += 1
            yield
            return
        with philox.seeded(*self.next_key(), part or 0, device):
            yield


def is_draw(target: Any, arguments: Mapping[str, Any]) -> bool:
    """Tell whether a call takes random values. Attention has the tag even without dropout."""
    if torch.Tag.nondeterministic_seeded not in getattr(target, "tags", ()):
        return target in philox.BY_ELEMENT
    name = name_of(target)
    return arguments.get("dropout_p") != 0 and "backward" not in name and "choice" not in name


def is_indexed(operator: Any, arguments: Mapping[str, Any]) -> bool:
    """Tell whether `by_element` is for this call. Any other is drawn whole, by PyTorch."""
    if operator not in DISTRIBUTIONS or arguments.get("generator") is not None:
        return False
    dtypes = (x.dtype if isinstance(x, Tensor) else x for x in arguments.values())
    is_strided = all(x.layout is torch.strided for x in arguments.values() if isinstance(x, Tensor))
    return is_strided and not any(isinstance(x, torch.dtype) and x.is_complex for x in dtypes)


@functools.cache
def is_composite(operator: Any) -> bool:
    """Such a random operator, like `dropout`, is still in one piece under `inference_mode`."""
    is_seeded = torch.Tag.nondeterministic_seeded in operator.tags
    return is_seeded and operator.has_kernel_for_dispatch_key("CompositeImplicitAutograd")


def by_element(operator: Any, arguments: Mapping[str, Any], draw: DrawFunction) -> Any:
    """Return the call's result, made of `draw` and elementwise operators, or else NotImplemented.

    Parameters that ATen would refuse are left to it.
    """
    if is_composite(operator):
        args, kwargs = split_arguments(operator, arguments)
        return operator.decompose(*args, **kwargs)
    if is_indexed(operator, arguments):
        return DISTRIBUTIONS[operator](draw, **arguments)
    written = _torch.signature_of(operator).written
    if len(written) != 1 or not is_indexed(pure := _torch.out_of_place(operator), arguments):
        return NotImplemented
    new = by_element(pure, {x: arguments[x] for x in _torch.signature_of(pure).names}, draw)
    return new if new is NotImplemented else overwrite(arguments[written[0]], new)


def overwrite(target: Tensor, new: Tensor) -> Tensor:
    """Write a draw into `self`, or into an `out` that may have any size."""
    return (target if target.shape == new.shape else target.resize_(new.shape)).copy_(new)


def drawn_whole(kernel: Any, like: Tensor, key: tuple[int, int], **parameters: Any) -> Tensor:
    """Do what a `DrawFunction` does, for a plain tensor."""
    seed, number = key
    new: Tensor = kernel(**described(like), **parameters, seed=seed, draw=number)
    return new if new.stride() == like.stride() else like.copy_(new)


def described(like: Tensor) -> dict[str, Any]:
    return {"size": [*like.shape], "dtype": like.dtype, "device": like.device}


DISTRIBUTIONS: dict[Any, _Distribution] = {}
"""Each takes a `DrawFunction` and the operator's named arguments. It may return NotImplemented."""


def _distribution(names: str) -> Callable[[_Distribution], _Distribution]:
    def register(function: _Distribution) -> _Distribution:
        for name, _, overload in (each.partition(".") for each in names.split()):
            if operator := getattr(getattr(aten, name), overload or "default", None):
                DISTRIBUTIONS[operator] = function
        return function

    return register


def _blank(self: Tensor | None = None, size: Any = None, **given: Any) -> Tensor:
    """Return an empty tensor like the result of a factory, or of an operator that fills `self`."""
    names = "dtype", "layout", "device", "memory_format"
    options = {name: given[name] for name in names if given.get(name) is not None}
    make = aten.empty.memory_format if self is None else aten.empty_like.default
    return make(size if self is None else self, **options)  # type: ignore[no-any-return]


def _cast(tensor: Tensor, dtype: torch.dtype) -> Any:
    return tensor if tensor.dtype is dtype else aten._to_copy.default(tensor, dtype=dtype)


def _fractions(draw: DrawFunction, like: Tensor) -> Tensor:
    """They lie strictly between 0 and 1, and have at least the precision of float32."""
    wide = torch.float64 if like.dtype is torch.float64 else torch.float32
    return draw(philox.uniform, like if like.dtype is wide else _blank(like, dtype=wide))


def _affine(values: Tensor, scale: Any, shift: Any) -> Tensor:
    """An `add` with an `alpha` would be fused on some processors, and round otherwise."""
    values = values if not isinstance(scale, Tensor) and scale == 1 else values * scale
    return values if not isinstance(shift, Tensor) and shift == 0 else values + shift


def _quantiles(draw: DrawFunction, like: Tensor, quantile: Callable[[Tensor], Tensor]) -> Any:
    """Return a distribution's values at uniform quantiles, which takes one draw an element."""
    if not like.is_floating_point():
        return NotImplemented
    return _cast(quantile(_fractions(draw, like)), like.dtype)


def _require(truths: Tensor, message: str) -> None:
    """Refuse what ATen's CPU kernels do. On a GPU, the answer would stall the host."""
    if truths.device.type == "cpu":
        aten._assert_async.msg(truths.all(), message)


def _gaussian(fractions: Tensor, mean: Any, std: Any) -> Tensor:
    return _affine(_affine(fractions, 2, -1).erfinv(), std * math.sqrt(2), mean)


@_distribution("bernoulli.p")
def _mask(draw: DrawFunction, self: Tensor, p: float, **_: Any) -> Any:
    if not 0 <= p <= 1:
        return NotImplemented
    return draw(philox.dropout_mask, _blank(self, memory_format=_BY_ROWS), keep=p, value=1)


@_distribution("native_dropout")
def _dropout(draw: DrawFunction, input: Tensor, p: float, train: bool | None) -> Any:
    if not (0 <= p <= 1 and input.is_floating_point()):
        return NotImplemented
    if train is False:
        return input.clone(), torch.ones_like(input, dtype=torch.bool)
    mask = draw(philox.dropout_mask, _blank(input, dtype=torch.bool), keep=1 - p, value=1)
    # Backward is the same product, for which ATen has one kernel.
    return aten.native_dropout_backward.default(input, mask, 0 if p == 1 else 1 / (1 - p)), mask


@_distribution("bernoulli bernoulli.Tensor")
def _bernoulli(draw: DrawFunction, self: Tensor, p: Tensor | None = None, **_: Any) -> Any:
    if not (chances := self if p is None else p).is_floating_point():
        return NotImplemented
    _require(chances.clamp(0, 1) == chances, "bernoulli needs probabilities between 0 and 1.")
    if chances.device != self.device:
        chances = aten._to_copy.default(chances, device=self.device)
    fractions = _fractions(draw, _blank(self, dtype=chances.dtype, memory_format=_BY_ROWS))
    return _cast(fractions < chances.expand(self.shape), self.dtype)


@_distribution("rand rand.generator rand_like rand_like.generator uniform")
def _uniform(draw: DrawFunction, **arguments: Any) -> Any:
    low, high, like = arguments.get("from", 0), arguments.get("to", 1), _blank(**arguments)

    def quantile(fractions: Tensor) -> Tensor:
        if fractions.dtype is not like.dtype:  # Rounding to nearest could give 1.
            steps = 2 / torch.finfo(like.dtype).eps
            fractions = (fractions * steps).floor() / steps
        return _affine(fractions, high - low, low)

    return _quantiles(draw, like, quantile) if 0 <= high - low < math.inf else NotImplemented


@_distribution("""
    randn randn.generator randn_like randn_like.generator normal_functional normal.float_float
""")  # fmt: skip
def _normal(draw: DrawFunction, mean: float = 0, std: float = 1, **arguments: Any) -> Any:
    if not std >= 0:
        return NotImplemented
    return _quantiles(draw, _blank(**arguments), lambda x: _gaussian(x, mean, std))


@_distribution("normal.Tensor_float normal.float_Tensor normal.Tensor_Tensor")
def _normal_of_tensors(draw: DrawFunction, mean: Any, std: Any, **_: Any) -> Any:
    if isinstance(std, Tensor):
        _require(std >= 0, "normal needs standard deviations of at least 0.")
    elif not std >= 0:
        return NotImplemented
    tensors = [each for each in (mean, std) if isinstance(each, Tensor)]
    shape = torch.broadcast_shapes(*(each.shape for each in tensors))
    like = _blank(tensors[0].expand(shape), memory_format=_BY_ROWS)
    return _quantiles(draw, like, lambda x: _gaussian(x, mean, std))


@_distribution("log_normal")
def _log_normal(draw: DrawFunction, self: Tensor, mean: float, std: float, **_: Any) -> Any:
    if not std > 0:
        return NotImplemented
    return _quantiles(draw, _blank(self), lambda x: _gaussian(x, mean, std).exp())


@_distribution("exponential")
def _exponential(draw: DrawFunction, self: Tensor, lambd: float, **_: Any) -> Any:
    if not lambd > 0:
        return NotImplemented
    return _quantiles(draw, _blank(self), lambda x: x.log() / -lambd)


@_distribution("cauchy")
def _cauchy(draw: DrawFunction, self: Tensor, median: float, sigma: float, **_: Any) -> Any:
    if not sigma > 0:
        return NotImplemented
    return _quantiles(
        draw, _blank(self), lambda x: _affine(((x - 0.5) * math.pi).tan(), sigma, median)
    )


@_distribution("geometric")
def _geometric(draw: DrawFunction, self: Tensor, p: float, **_: Any) -> Any:
    if not 0 < p < 1:
        return NotImplemented
    return _cast((_fractions(draw, _blank(self)).log() / math.log1p(-p)).ceil(), self.dtype)


@_distribution("""
    randint randint.generator randint.low randint.low_generator randint_like randint_like.generator
    randint_like.low_dtype randint_like.low_generator_dtype random random.to random.from
""")  # fmt: skip
def _integers(draw: DrawFunction, **arguments: Any) -> Any:
    like = _blank(**arguments)
    exact = _exact_integers(like.dtype)
    low, high = arguments.get("low", arguments.get("from", 0)), arguments.get("high")
    high = next(each for each in (high, arguments.get("to"), exact.stop) if each is not None)
    if not (exact.start <= low < high <= exact.stop and high - low <= 2**63):
        return NotImplemented
    values = draw(philox.uniform, _blank(like, dtype=torch.int64))
    values = values % (high - low) if high - low < 2**63 else values
    return _cast(_affine(values, 1, low), like.dtype)


def _exact_integers(dtype: torch.dtype) -> range:
    if dtype.is_floating_point:
        largest = int(2 / torch.finfo(dtype).eps)
        return range(-largest, largest + 1)
    if dtype is torch.bool:
        return range(2)
    return range(torch.iinfo(dtype).min, torch.iinfo(dtype).max + 1)


@_distribution("rrelu_with_noise")
def _rrelu(
    draw: DrawFunction,
    self: Tensor,
    noise: Tensor,
    lower: float,
    upper: float,
    training: bool,
    **_: Any,
) -> Any:
    self = self if self.is_contiguous() else self.clone(memory_format=_BY_ROWS)
    if not training:
        return aten.leaky_relu.default(self, (lower + upper) / 2)
    if not (lower <= upper and self.is_floating_point()):
        return NotImplemented
    slopes = _quantiles(draw, _blank(self), lambda x: _affine(x, upper - lower, lower))
    slopes = slopes.masked_fill(self > 0, 1)
    noise.copy_(slopes)
    return self * slopes


@_distribution("rrelu_with_noise_")
def _rrelu_in_place(draw: DrawFunction, self: Tensor, **arguments: Any) -> Any:
    new = _rrelu(draw, self, **arguments)
    return new if new is NotImplemented else self.copy_(new)
