"""This module tells a model's per-sample draws from those for the whole batch, which it shares.

One process flips LayerDrop's coin, or draws a weight's noise, once for the batch, so all ranks must
get that one value. A draw is shared if neither its operands nor its size depend on the batch.

Finding that out slows every operator down a little. A model whose code names no random function
but dropout, and which has made no shared draw, is therefore watched only now and then.
"""

import sys
import threading
import traceback
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from oarlock.base._torch import in_backward, uncompiled
from oarlock.base.errors import UsageError
from oarlock.parallel import _torch
from oarlock.parallel.rng.functions import (
    RANDOM_FUNCTIONS,
    is_size_read,
    names_random_function,
    shape_of_draw,
)
from oarlock.parallel.rng.loop_draws import stop_watching_loop
from oarlock.parallel.rng.sizes import BatchSizes, ModelSizes
from oarlock.parallel.rng.streams import RankStream

_FIRST_CALLS = 3
_INTERVAL = 50

_VALUE_READS = {Tensor.tolist, Tensor.numpy, Tensor.__array__}
_INDEXING = {Tensor.__getitem__, Tensor.unbind}
#: These take nothing but the dtype and the device from their first operand.
_LIKE_FACTORIES = {Tensor.new_empty, Tensor.new_zeros, Tensor.new_ones, Tensor.new_full}

_running = threading.local()


class ModelDraws:
    """This class holds what a wrapper has learnt about its model's draws."""

    def __init__(self, model: nn.Module, position: int) -> None:
        self.model, self.position = model, position
        self.calls = 0
        self.has_per_sample_draws = False
        #: Each shared draw is noted by its place in the code and its shape. It then stays shared,
        #: also for a later batch whose size happens to be that of the draw.
        self.shared: set[tuple[object, ...]] = set()
        #: The tensors that do not depend on the batch are kept here by id, except for parameters.
        self.independent = weakref.WeakValueDictionary[int, Tensor]()
        self._inspect()
        for each in (x for layer in model.modules() for x in vars(layer).values()):
            if isinstance(each, Tensor):
                self.independent[id(each)] = each

    def should_watch(self, is_compiling: bool) -> bool:
        """Count a call, and return whether to watch it."""
        if in_backward():
            return bool(self.shared)
        if not (self.model.training or torch.is_grad_enabled()):
            return bool(self.shared) or (self._may_share and not self._has_fast_path)
        is_due = self.calls < _FIRST_CALLS or self.calls % _INTERVAL == 0
        self.calls += torch.is_grad_enabled()
        if is_due:
            self._inspect()
        is_due &= not (is_compiling or self.is_compiled)
        return is_due or self._may_share or bool(self.shared)

    def _inspect(self) -> None:
        layers = list(self.model.modules())
        classes: set[type] = set(map(type, layers))
        self.sizes = ModelSizes(self.model)
        self.is_compiled = any(map(_torch.is_compiled, layers))
        self._may_share = any(map(names_random_function, classes))
        # In inference, that layer computes its padding differently if it is watched.
        self._has_fast_path = nn.TransformerEncoder in classes
        self.independent.update({id(each): each for each in self.model.buffers()})


class ModelStream(RankStream):
    """This stream serves one call of a model, and leaves shared draws to the script's generator."""

    def __init__(self, known: ModelDraws, inputs: Sequence[Any]) -> None:
        super().__init__(known.position)
        self._known, self._inputs = known, inputs
        self._classifier: _DrawClassifier | None = None

    def __enter__(self) -> None:
        uncompiled(self._enter_model)(torch.compiler.is_compiling())

    def _enter_model(self, is_compiling: bool) -> None:
        known, is_watched = self._known, self._known.should_watch(is_compiling)
        stop_watching_loop()
        self._enter()
        if is_watched and self._outside:  # Otherwise it is inside another wrapper, which watches.
            sizes = BatchSizes(known.sizes, self._inputs)
            classifier = _DrawClassifier(known, self, sizes, is_compiling or known.is_compiled)
            _running.sizes, self._classifier = sizes, classifier.__enter__()

    def _exit(self) -> None:
        if self._classifier:
            self._classifier.__exit__(None, None, None)
            _running.sizes = None
        super()._exit()
        if self.has_drawn and not self._known.has_per_sample_draws:
            self._known.has_per_sample_draws, self._known.calls = True, 0


class _DrawClassifier(TorchFunctionMode):
    """This mode follows what depends on the batch, and shares the draws that do not."""

    def __init__(
        self, known: ModelDraws, stream: RankStream, sizes: BatchSizes, is_compiled: bool
    ) -> None:
        super().__init__()
        self._known, self._stream, self._sizes = known, stream, sizes
        self._is_compiled = is_compiled
        if is_compiled:  # Its own reads cannot be seen, and those that can are the compiler's.
            sizes.note_inputs_read()
        #: The shapes that were read from independent tensors are kept here by id.
        self._shapes: dict[int, torch.Size] = {}

    @_torch.never_compiled_alone
    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        is_draw = func in RANDOM_FUNCTIONS and kwargs.get("generator") is None
        if torch.compiler.is_compiling():
            result = func(*args, **kwargs)
            if is_draw and isinstance(result, Tensor):
                _break_graph_if_shared(args[0] if args else None, result.shape)
            return result
        if is_draw and (shape := self._shape_if_shared(func, args, kwargs)) is not None:
            before = self._stream.shared_draws
            with self._stream.suspended(shape.numel()):
                result = func(*args, **kwargs)
            if self._stream.shared_draws > before:  # Dropout with p=0 draws nothing.
                _refuse_in_checkpoint(func)
            self._note_independent(result)
            return result
        result = func(*args, **kwargs)
        if isinstance(result, torch.Size | int):
            if args and isinstance(args[0], Tensor):
                self._note_read(func, args[0], result)
        elif func in _VALUE_READS:
            if not self._is_independent(args[0]):
                self._sizes.note_values_read()
        elif not is_draw:
            if func in _INDEXING and self._takes_samples(*args):
                self._sizes.note_indexed(args[0])
            for each in result if isinstance(result, tuple) else (result,):
                if isinstance(each, Tensor) and self._is_independent_result(
                    func, args, kwargs, each
                ):
                    self._note_independent(each)
        return result

    def _note_independent(self, tensor: Tensor) -> None:
        if not isinstance(tensor, nn.Parameter):  # `swap_tensors` refuses a weakly referenced one.
            self._known.independent[id(tensor)] = tensor

    def _takes_samples(self, tensor: Tensor, index: object = 0, *_: object) -> bool:
        is_of_batch = tensor.ndim > 1 and not (tensor.is_nested or self._is_independent(tensor))
        return is_of_batch and type(index) is int

    def _note_read(self, func: Any, tensor: Tensor, result: torch.Size | int) -> None:
        if not tensor.ndim:
            if type(result) is int and func in (Tensor.item, Tensor.__int__, Tensor.__index__):
                self._sizes.note_read([result])
        elif self._is_independent(tensor):
            if isinstance(result, torch.Size):
                self._shapes[id(result)] = result
        elif is_size_read(func, result) and not (tensor.is_nested or self._is_compiled):
            self._sizes.note_read(tensor.shape)

    def _is_independent_result(
        self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Tensor
    ) -> bool:
        args = args[1:] if func in _LIKE_FACTORIES else args
        if args and isinstance(args[0], Tensor) and args[0].ndim:
            if not self._is_independent(args[0]):  # Nearly all calls end here.
                return False
            args = args[:1] if func in (Tensor.to, Tensor.type_as) else args
        operands = _tensors_with_dims(values := [*args, *kwargs.values()])
        if result.is_nested or not all(map(self._is_independent, operands)):
            return False
        is_sized_by_operands = bool(operands) and not any(map(_may_hold_size, values))
        return is_sized_by_operands or self._has_independent_size(result.shape, values)

    def _shape_if_shared(
        self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> torch.Size | None:
        values = [*args, *kwargs.values()]
        is_free = all(map(self._is_independent, _tensors_with_dims(values)))
        shape = shape_of_draw(func, args, kwargs)
        if shape is None or not (is_free or self._is_compiled or shape == (1,)):
            return None

        caller = sys._getframe(2)
        draw = (caller.f_code, caller.f_lasti, shape)
        if self._is_compiled and not (is_free and _tensors_with_dims(values)):
            is_shared = self._sizes.are_of_model(shape, is_of_tensor=not is_free)
        else:
            is_shared = is_free and self._has_independent_size(shape, values)
        if is_shared:
            self._known.shared.add(draw)
        return shape if is_shared or draw in self._known.shared else None

    def _has_independent_size(self, shape: torch.Size, arguments: Sequence[Any]) -> bool:
        given = (x.shape if isinstance(x, Tensor) else self._shapes.get(id(x)) for x in arguments)
        return shape in given or self._sizes.are_independent(shape)

    def _is_independent(self, tensor: Tensor) -> bool:
        return (
            id(tensor) in self._known.independent
            or isinstance(tensor, nn.Parameter)
            or hasattr(tensor, "_gathered_as")  # It is a parameter that ZeRO has gathered.
        )


def _break_graph_if_shared(operand: object, shape: torch.Size) -> None:
    """Compiled code has only one generator, so a draw that may be shared has to run outside it."""
    if isinstance(operand, nn.Parameter) or (
        _torch.is_static(shape) and _is_of_model(tuple(shape), isinstance(operand, Tensor))
    ):
        _torch.break_graph(
            "All ranks must share a random draw for the whole batch, which a compiled graph cannot "
            "do. Make the draw outside the compiled code, or leave out fullgraph=True."
        )


@_torch.evaluated_at_compile_time
def _is_of_model(shape: tuple[int, ...], is_of_tensor: bool) -> bool:
    return bool(_running.sizes.are_of_model(shape, is_of_tensor))


def _tensors_with_dims(values: Sequence[Any]) -> list[Tensor]:
    """A tensor without dims is left out, since it acts as a number does."""
    found = []
    for each in values:
        if isinstance(each, Tensor) and each.ndim:
            found.append(each)
        elif isinstance(each, list | tuple):
            found += _tensors_with_dims(each)
    return found


def _may_hold_size(value: object) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_may_hold_size, value))
    if isinstance(value, Tensor):
        return not (value.ndim or value.is_floating_point())
    return isinstance(value, slice) or (type(value) is int and value >= 0)


def _refuse_in_checkpoint(func: Any) -> None:
    """Backward runs a checkpointed part of the model again, but without the wrapper's stream."""
    is_inside = False
    for frame, _ in traceback.walk_stack(None):
        is_inside |= frame.f_code.co_qualname in ("checkpoint", "CheckpointFunction.forward")
        if is_inside and frame.f_code.co_qualname == "Wrapper.forward":
            raise UsageError(
                f"The model calls {func.__name__} once for the whole batch inside an activation "
                "checkpoint, where the ranks cannot share the draw. Draw it outside the "
                "checkpointed function, and pass it in."
            )
