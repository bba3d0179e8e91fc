"""This module gives each rank its own numbers for what the training loop draws per sample.

A diffusion model's loop draws `torch.randint(steps, (len(x),))` before it calls the model. No
tensor of the batch takes part in that call, so only a mode can see it. The mode is active from the
moment that the loader yields a batch until a wrapper is called, and so costs next to nothing.
"""

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from oarlock.comm import world
from oarlock.parallel import _torch
from oarlock.parallel.rng.functions import RANDOM_FUNCTIONS, is_size_read, shape_of_draw
from oarlock.parallel.rng.streams import RankStream


class LoopDraws(TorchFunctionMode):
    """This mode takes a draw to be per sample if it has a length that was read from the batch."""

    def __init__(self, batch_class: type[Tensor]) -> None:
        super().__init__()
        self._batch_class, self._lengths = batch_class, set[int]()

    def start(self) -> None:
        self._lengths.clear()
        stop_watching_loop()
        _torch.push_unscoped_mode(self)

    def stop(self) -> None:
        _torch.remove_modes(lambda each: each is self)

    @_torch.never_compiled_alone
    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        may_draw = self._lengths and func in RANDOM_FUNCTIONS and kwargs.get("generator") is None
        if may_draw and not self._lengths.isdisjoint(shape_of_draw(func, args, kwargs) or ()):
            with RankStream(world.get_rank()):
                return func(*args, **kwargs)
        result = func(*args, **kwargs)
        if args and isinstance(args[0], self._batch_class) and is_size_read(func, result):
            self._lengths.update(itertools.accumulate(args[0].shape, operator.mul))
        return result


def stop_watching_loop() -> None:
    _torch.remove_modes(lambda each: isinstance(each, LoopDraws))
