"""Tells a model's draws for the whole batch from those for each sample, and shares the former.

One process flips LayerDrop's coin, or draws a weight's noise, once for the batch, so all ranks must
get that one value. Finding such draws slows every operator down a little. A model that has shown
none is therefore watched only in its first calls, and then now and again.
"""

import contextlib
import traceback
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from oarlock.base._torch import in_backward, uncompiled
from oarlock.base.errors import UsageError
from oarlock.parallel import _torch
from oarlock.parallel.rng.streams import DRAWS, TURNS, RankStream
from oarlock.parallel.trees import leaves

_FIRST_CALLS = 3
_INTERVAL = 50

#: These draw a number for each element of their operand.
ELEMENTWISE_DRAWS = {
    *(F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout, F.feature_alpha_dropout),
    *(torch.dropout, F.rrelu, F.gumbel_softmax, torch.normal, torch.poisson),
    *(F.scaled_dot_product_attention, F.multi_head_attention_forward),
    *(torch.rand_like, torch.randn_like, torch.randint_like, torch.bernoulli, torch.multinomial),
    *(Tensor.bernoulli, Tensor.multinomial, Tensor.bernoulli_, Tensor.normal_, Tensor.uniform_),
    *(Tensor.random_, Tensor.exponential_),
}
_DRAWS = ELEMENTWISE_DRAWS | {torch.rand, torch.randn, torch.randint}
_CHOICES = {torch.multinomial, Tensor.multinomial}


class ModelDraws:
    """What a wrapper has learnt of its model's draws."""

    def __init__(self, model: nn.Module, position: int) -> None:
        self.model, self.position = model, position
        self.calls = 0
        self.for_samples = self.for_batch = False
        #: Whether it draws a vector of one number also for a share of several samples.
        self.has_coin = False

    def are_sought(self) -> bool:
        """Whether to watch this call, which it counts."""
        if self.for_batch or in_backward():
            return self.for_batch
        if not (self.model.training or torch.is_grad_enabled()):
            return False
        is_due = self.calls < _FIRST_CALLS or self.calls % _INTERVAL == 0
        self.calls += torch.is_grad_enabled()
        return is_due and not any(map(_torch.is_compiled, self.model.modules()))


class ModelStream(RankStream):
    """That of one call of a model, whose draws for the whole batch are the script's."""

    def __init__(self, known: ModelDraws, inputs: object) -> None:
        super().__init__(known.position)
        self._known, self._inputs = known, inputs
        self._watch: _DrawClassifier | None = None

    def __enter__(self) -> None:
        uncompiled(self._enter_model)(torch.compiler.is_compiling())

    def _enter_model(self, is_compiled: bool) -> None:
        known = self._known
        is_watched = not is_compiled and known.are_sought()
        if not (is_watched or is_compiled or known.for_samples) and TURNS.are_needed:
            return  # the thread need not wait for a model that draws nothing
        watch = _DrawClassifier(known, self, self._inputs) if is_watched else None
        self._enter()
        if watch and self._outside:  # or it is inside another wrapper, which watches
            self._watch = watch.__enter__()

    def _exit(self) -> None:
        if self._watch:
            self._watch.__exit__(None, None, None)
        super()._exit()
        if self.has_drawn and not self._known.for_samples:
            self._known.for_samples, self._known.calls = True, 0


class _DrawClassifier(TorchFunctionMode):
    def __init__(self, known: ModelDraws, stream: RankStream, inputs: object) -> None:
        super().__init__()
        self._known, self._stream = known, stream
        lengths = (len(x) for x in leaves(inputs) if isinstance(x, Tensor) and x.ndim)
        self._has_one_sample = next(lengths, None) == 1
        weights = (*known.model.parameters(), *known.model.buffers())
        #: By id, the weights and their shapes, and what was made from them alone, in their shape.
        self._kept: dict[int, object] = {id(each): each for each in weights}
        self._made = weakref.WeakValueDictionary[int, Tensor]()

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        if func in _DRAWS and kwargs.get("generator") is None:
            with self._source_for(func, args, kwargs):
                result = func(*args, **kwargs)
        else:
            result = func(*args, **kwargs)
        if args and self._is_weight(args[0]) and all(map(self._is_weight, _operands(args, kwargs))):
            if isinstance(result, torch.Size):
                self._kept[id(result)] = result
            elif isinstance(result, Tensor) and result.shape == getattr(args[0], "shape", args[0]):
                self._made[id(result)] = result
        return result

    def _source_for(
        self, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> contextlib.AbstractContextManager[None]:
        is_repeated = _is_checkpointed()
        DRAWS.are_repeated |= is_repeated
        if not self._is_for_batch(func, args, kwargs):
            return contextlib.nullcontext()
        if is_repeated:
            raise UsageError(
                f"The model calls {func.__name__} once for the whole batch inside an activation "
                "checkpoint, where the ranks cannot share the draw. Draw it outside the "
                "checkpointed function, and pass it in."
            )
        self._known.for_batch = True
        return self._stream.left()

    def _is_for_batch(
        self, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> bool:
        operands = _operands(args, kwargs)
        if operands and all(map(self._is_weight, operands)):
            # Several choices by the same odds are the samples' own, as negative samples are.
            return func not in _CHOICES or [*args[1:], kwargs.get("num_samples")][0] == 1
        tensors = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
        tensors = tensors or [func(*args, **kwargs | {"device": "meta", "pin_memory": False})]
        shape = max((each.shape for each in tensors), key=lambda x: (x.numel() != 1, len(x)))
        self._known.has_coin |= shape == (1,) and not self._has_one_sample
        return not shape or (shape == (1,) and self._known.has_coin)

    def _is_weight(self, value: object) -> bool:
        is_gathered = hasattr(value, "_gathered_as")  # under ZeRO
        return is_gathered or id(value) in self._kept or id(value) in self._made


def _operands(args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor | torch.Size]:
    """Without numbers, which are alike on all ranks."""
    values = (*args, *kwargs.values())
    return [x for x in values if isinstance(x, torch.Size) or (isinstance(x, Tensor) and x.ndim)]


def _is_checkpointed() -> bool:
    """Whether backward will run this part of the model again, and so without its wrapper."""
    is_inside = False
    for frame, _ in traceback.walk_stack(None):
        is_inside |= frame.f_code.co_qualname in ("checkpoint", "CheckpointFunction.forward")
        if is_inside and frame.f_code.co_qualname == "Wrapper.forward":
            return True
    return False
