"""These operators give each element a value that follows from a seed, a draw and its index alone.

The index is the element's place in the whole tensor, in row-major order. So a rank computes its
shard and nothing else, and the shards of any layout make up the same tensor. The generator is
Philox4x32-10. A CPU runs the C core's `philox.h`, and any other device the same in ATen operators.
"""

import contextlib
import functools
import importlib.util
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from oarlock._native import philox as native
from oarlock.base.random import forked, seed_only

log = logging.getLogger("oarlock.to_static")

_WORD = 2**32 - 1
_MULTIPLIERS, _KEY_STEPS, _ROUNDS = (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85), 10


class Window(NamedTuple):
    """Of every `period` consecutive elements, a window takes `length`, beginning at `start`.

    Sharding a dim is one window on the flattened tensor, even in groups. A rank's shard is a list
    of windows, each of which is taken of what the earlier ones leave.
    """

    period: int
    start: int
    length: int


def dropout_mask(
    size: Sequence[int],
    keep: float,
    value: float,
    dtype: torch.dtype,
    device: torch.device,
    seed: int,
    draw: int,
    windows: Sequence[Window] = (),
) -> Tensor:
    """Each element is `value` with chance `keep`, or zero."""
    threshold = round(keep * 2**31)
    if (mask := _native_memory(size, dtype, device)) is None:
        given = _scalar(threshold, device), torch.full((), value, dtype=dtype, device=device)
        return _by_operators(_masked, size, device, seed, draw, windows, *given)
    where = mask.data_ptr(), mask.numel(), seed, draw, windows
    native.mask(*where, threshold, _bits_of(value, dtype), dtype.itemsize)
    return mask


def uniform(
    size: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
    seed: int,
    draw: int,
    windows: Sequence[Window] = (),
) -> Tensor:
    """A float32 or a float64 lies strictly between 0 and 1. An int64 is any that is not negative.

    >>> whole = uniform([2, 4], torch.float32, torch.device("cpu"), 7, 0)
    >>> columns = uniform([2, 3], torch.float32, torch.device("cpu"), 7, 0, [Window(4, 1, 3)])
    >>> columns.equal(whole[:, 1:])
    True
    """
    if dtype is torch.float32:
        if (values := _native_memory(size, dtype, device)) is None:
            return _by_operators(_fractions, size, device, seed, draw, windows)
        native.uniform(values.data_ptr(), values.numel(), seed, draw, windows)
        return values
    pairs = [Window(*(2 * x for x in each)) for each in windows]
    if (values := _native_memory(size, torch.int64, device)) is None:
        words = _by_operators(torch.clone, [*size, 2], device, seed, draw, pairs)
        values = words[..., 0] | (words[..., 1] & 2**31 - 1) << 32
    else:
        native.words(values.data_ptr(), 2 * values.numel(), seed, draw, pairs)
        values &= 2**63 - 1
    return values if dtype is torch.int64 else (values >> 10 | 1).double().mul_(2**-53)


BY_ELEMENT = (dropout_mask, uniform)


@contextlib.contextmanager
def seeded(seed: int, draw: int, part: int, device: torch.device) -> Iterator[None]:
    """In this context PyTorch's own generators are seeded for a draw that has no index.

    `part` is 0 for a whole result. Only a GPU's fused attention draws in several.
    """
    with forked([device]):
        seed_only([device], hash((seed, draw, part)) % 2**63)
        yield


def call_seeded(
    name: str, args: Sequence[Any], key: Sequence[int], on: torch.device, **kwargs: Any
) -> Any:
    """Call the operator of that name, with the generators `seeded` by this key."""
    seed, draw, part = key
    with seeded(seed, draw, part, on):
        return functools.reduce(getattr, name.split("."), torch.ops)(*args, **kwargs)  # type: ignore[operator]


def _native_memory(size: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor | None:
    """Return a tensor for the C core to fill, unless it would be on another device, or fake."""
    if device.type != "cpu":
        return None
    memory = torch.empty(size, dtype=dtype, device=device)
    return memory if type(memory) is Tensor else None


@functools.lru_cache(maxsize=256)
def _bits_of(value: float, dtype: torch.dtype) -> int:
    number = torch.full((1,), value, dtype=dtype, device="cpu")
    return int.from_bytes(number.view(torch.uint8).tolist(), "little")


def _scalar(number: int, device: torch.device) -> Tensor:
    """A fill does not wait for the device, as a copy from the host does."""
    return torch.full((), number, dtype=torch.int64, device=device)


def _by_operators(
    convert: Callable[..., Tensor],
    size: Sequence[int],
    device: torch.device,
    seed: int,
    draw: int,
    windows: Sequence[Window],
    *parameters: Tensor,
) -> Tensor:
    """Return `convert(words, *parameters)`. The numbers go in tensors, so one kernel serves all."""
    count, numbers = math.prod(size), [x for each in windows for x in each]
    step = 1 if any(each % 4 for each in (count, *numbers)) else 4
    key = [_scalar(each, device) for each in (seed, draw)]
    places = [[_scalar(x, device) for x in each] for each in windows]
    is_real_gpu = device.type == "cuda" and type(key[0]) is Tensor
    function = _compiled if is_real_gpu and count else elements
    return function(convert, count // step, step, key, places, *parameters).view(size)


def elements(
    convert: Callable[..., Tensor],
    count: int,
    step: int,
    key: Sequence[Tensor],
    windows: Sequence[Sequence[Tensor]],
    *parameters: Tensor,
) -> Tensor:
    """Return `count` runs of `step` elements. A run is one word, or a whole block of four."""
    indices = torch.arange(count, device=key[0].device) * step
    for period, start, length in reversed(windows):
        indices = indices // length * period + start + indices % length
    words = block(key[0], key[1], indices >> 2)
    if step == 4:
        return torch.stack([convert(each, *parameters) for each in words], 1)
    is_odd, is_late = (indices & 1).bool(), (indices & 2).bool()
    early, late = torch.where(is_odd, words[1], words[0]), torch.where(is_odd, words[3], words[2])
    return convert(torch.where(is_late, late, early), *parameters)


def block(seed: Tensor, draw: Tensor, index: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the four words of each block. All are int64, since ATen has no unsigned arithmetic."""
    a, b, c, d = index & _WORD, index >> 32 & _WORD, draw & _WORD, draw >> 32 & _WORD
    for round in range(_ROUNDS):
        # With 2^32 taken off its multiplier, a product fits. The high half is then short by x.
        left, right = a * (_MULTIPLIERS[0] - 2**32), c * (_MULTIPLIERS[1] - 2**32)
        low = (seed & _WORD) + round * _KEY_STEPS[0] & _WORD
        high = (seed >> 32) + round * _KEY_STEPS[1] & _WORD
        a, c = (right >> 32) + c ^ b ^ low, (left >> 32) + a ^ d ^ high
        b, d = right & _WORD, left & _WORD
    return a, b, c, d


def _masked(words: Tensor, threshold: Tensor, value: Tensor) -> Tensor:
    return torch.where(words >> 1 < threshold, value, torch.zeros_like(value))


def _fractions(words: Tensor) -> Tensor:
    return (words >> 8 | 1).float() * 2**-24


class _Compiled:
    """This runs `elements` as one kernel of Inductor's, or as it is where that cannot be built."""

    def __init__(self) -> None:
        self._function: Callable[..., Tensor] | None = None

    def __call__(self, *args: Any) -> Tensor:
        try:
            self._function = self._function or self._made()
            with torch.compiler.set_stance("default"):  # an eager step turns compiling off
                return self._function(*args)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            if self._function is elements:
                raise
            log.warning("Random values take longer, since their kernel did not compile: %s", error)
            self._function = elements
            return elements(*args)

    @staticmethod
    def _made() -> Callable[..., Tensor]:
        if importlib.util.find_spec("triton") is None:  # Inductor takes seconds to find that out.
            raise ModuleNotFoundError("Triton is not installed.")
        return torch.compile(elements, dynamic=True)


_compiled = _Compiled()
