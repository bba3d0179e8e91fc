"""Code on plain tensors can get the random values that a step gets, so the two can be compared."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from oarlock.base.random import forked, seed_only
from oarlock.graph import _torch
from oarlock.graph.capture.draws import StepDraws, by_element, drawn_whole, is_composite, is_draw


@contextlib.contextmanager
def drawing_as_a_step(seed: int, device: torch.device) -> Iterator[None]:
    """In this context, random operators give what they give in a step that has this seed."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(forked([device]))
        seed_only([device], seed)
        if device.type != "cpu":  # A vendor's attention and recurrent layers draw by themselves.
            stack.enter_context(sdpa_kernel(SDPBackend.MATH))
            stack.enter_context(_torch.portable_operators())
        with _PlainDraws(StepDraws(seed), device):
            yield


class _PlainDraws(_torch.TorchDispatchMode):
    def __init__(self, draws: StepDraws, device: torch.device) -> None:
        super().__init__()
        self._draws, self._device = draws, device

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        named = _torch.by_name(func, args, kwargs := kwargs or {})
        if not is_draw(func, named) or self._draws.is_reseeded or named.get("generator"):
            return func(*args, **kwargs)
        with self if is_composite(func) else contextlib.nullcontext():
            result = by_element(func, named, self._draw)
        if result is not NotImplemented:
            return result
        with self._draws.seeding(self._device):
            return func(*args, **kwargs)

    def _draw(self, kernel: Any, like: Tensor, /, **parameters: Any) -> Tensor:
        return drawn_whole(kernel, like, self._draws.next_key(), **parameters)
