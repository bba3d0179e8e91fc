"""This module tells a model's per-sample draws from those for the whole batch, which it shares.

One process flips LayerDrop's coin, or draws a weight's noise, once for the batch, so all ranks must
get that one value. A draw for a tensor shows by that tensor whom it is for. A draw that has only a
size is first made as the rank's own, and stays open until the model uses it. It is made again as a
shared one if that use shows it to be shared, or shows nothing and its size is not the batch's.
"""

import threading
import weakref
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from oarlock.parallel import _torch
from oarlock.parallel.rng import source, streams
from oarlock.parallel.rng.functions import (
    ARRAY_READS,
    FACTORIES,
    LIKE_FACTORIES,
    NUMBER_READS,
    is_draw,
    is_size_read,
    operands_of,
    shape_of_draw,
    undecidable,
)
from oarlock.parallel.rng.samples import is_elementwise, spans_samples
from oarlock.parallel.rng.sizes import BatchSizes
from oarlock.parallel.rng.source import SizeOrigin, SourcePlace
from oarlock.parallel.rng.streams import NOW, RankStream
from oarlock.parallel.rng.tape import Draw, Tape

#: After one of these, a draw's values no longer line up with what they were drawn for.
_MIXING = {"any", "all", "sum", "mean", "max", "min", "nonzero", "unique", "masked_select"}

_running = threading.local()


@dataclass
class ModelFacts:
    """These facts about a model last from one call to the next."""

    #: Each shared draw is noted by its line and its shape. It is then taken to be shared, also in
    #: a later batch whose size happens to be that of the draw.
    shared: set[tuple[str, torch.Size]] = field(default_factory=set)
    #: The tensors that do not depend on the batch are kept here by id, except for parameters.
    independent: weakref.WeakValueDictionary[int, Tensor] = field(
        default_factory=weakref.WeakValueDictionary
    )
    #: This is true if the last call drew something, and was not watched.
    has_drawn_unwatched: bool = False


@dataclass(eq=False)
class _ModelDraw(Draw):
    #: This is what its size says, which holds unless a use shows otherwise.
    is_shared: bool = False
    #: If it may not be shared, this is the name of its function.
    checkpointed: str = ""
    #: These are the digests of the rank's stream before and after it.
    span: tuple[int, int] = (0, 0)


class DrawClassifier(TorchFunctionMode):
    """This mode follows what depends on the batch, and shares the draws that do not."""

    def __init__(
        self, facts: ModelFacts, stream: RankStream, sizes: BatchSizes, is_compiled: bool
    ) -> None:
        super().__init__()
        self._facts, self._stream, self._sizes = facts, stream, sizes
        self._is_compiled, self._tape = is_compiled, Tape()
        if is_compiled:  # Its own reads cannot be seen, and those that can are the compiler's.
            sizes.note_inputs_read()
            _torch.show_compiled_draws_to_modes()
        #: The shapes that were read from independent tensors are kept here by id.
        self._shapes: dict[int, torch.Size] = {}
        #: These tensors have no values from the batch, but may have sizes from it.
        self._sized = weakref.WeakValueDictionary[int, Tensor]()
        self._samples_taken, self._runs = 0, Counter[str]()

    def start(self) -> None:
        _running.sizes = self._sizes
        self.__enter__()

    def finish(self) -> None:
        self.__exit__(None, None, None)
        _running.sizes = None
        self._decide(self._tape.open)

    @_torch.never_compiled_alone
    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            result = func(*args, **kwargs)
            if is_draw(func, args, kwargs) and isinstance(result, Tensor):
                _break_graph_if_shared(args[0] if args else None, result.shape)
            return result
        if self._tape.open:
            self._before_use(func, args, kwargs)
        if is_draw(func, args, kwargs):
            return self._draw(func, args, kwargs)
        result = self._tape.run(func, args, kwargs) if self._tape.open else func(*args, **kwargs)
        if isinstance(result, torch.Size | int):
            if args and isinstance(args[0], Tensor):
                self._note_read(func, args[0], result)
        elif func in ARRAY_READS:
            if not self._is_independent(args[0]):
                self._sizes.note_values_read()
        else:
            if func in (Tensor.__getitem__, Tensor.unbind):
                self._note_taken(*args)
            for each in result if isinstance(result, tuple) else (result,):
                if isinstance(each, Tensor):
                    self._note_result(func, args, kwargs, each)
        return result

    def _draw(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        operands = [each for each in operands_of(func, args, kwargs) if each.ndim]
        is_free = all(map(self._is_free, operands))
        if NOW.told is not None or not (is_free or self._is_compiled):
            return self._noted(func(*args, **kwargs), is_shared=NOW.told is False and is_free)
        if (shape := shape_of_draw(func, args, kwargs)) is None:
            return func(*args, **kwargs)
        frames = [*source.script_frames()]
        line = source.line_of(frames)
        if self._is_compiled and not (is_free and operands):
            is_shared = self._sizes.are_of_model(shape, is_of_tensor=not is_free)
        elif self._is_in_loop_over_samples(frames, line):
            return self._noted(func(*args, **kwargs), is_shared=False)
        elif func not in FACTORIES:
            values = [*args, *kwargs.values()]
            is_shared = all(map(self._is_independent, operands))
            is_shared = is_shared and self._has_independent_size(shape, values)
        elif (is_fixed := self._has_fixed_size(func, args, shape, frames)) is None:
            return func(*args, **kwargs)
        else:
            is_shared = is_fixed
        draw = _ModelDraw(line, shape, is_shared=is_shared or (line, shape) in self._facts.shared)
        draw.checkpointed = func.__name__ if streams.is_in_checkpoint(of_model=True) else ""
        is_differentiated = torch.is_grad_enabled() and any(x.requires_grad for x in operands)
        if self._is_compiled or is_differentiated or not (shape or self._tape.open):
            if not draw.is_shared:
                return self._noted(func(*args, **kwargs), is_shared=False)
            self._decide(self._tape.open)
            return self._noted(self._shared(draw, lambda: func(*args, **kwargs)), is_shared=True)
        before = streams.digest()
        result = self._noted(self._tape.run(func, args, kwargs, draw), draw.is_shared)
        draw.span = before, streams.digest()
        if isinstance(result, Tensor) and not draw.is_shared:
            self._sized[id(result)] = result
        return result

    def _has_fixed_size(
        self, func: Any, args: Sequence[Any], shape: torch.Size, frames: Sequence[FrameType]
    ) -> bool | None:
        """Return whether a factory's size seems fixed, or None if it surely is the batch's."""
        if not shape:
            return True
        origin = self._place(frames[0]).origin_of_size(func.__name__)
        if origin == SizeOrigin.BATCH:
            return None
        if origin == SizeOrigin.SETTING:
            # No use can show whether a rank's only sample has a value to itself.
            is_single = shape[0] == 1 and 1 in self._sizes.samples.counts
            return not is_single and self._sizes.are_independent(shape, may_be_read=False)
        samples = self._sizes.samples
        is_order = func is torch.randperm and shape[0] in samples.widths
        if origin == SizeOrigin.FIXED or (is_order and shape[0] not in samples.counts):
            return True
        return self._has_independent_size(shape, args)

    def _is_in_loop_over_samples(self, frames: Sequence[FrameType], line: str) -> bool:
        places = [self._place(each) for each in frames]
        origins = {at.origin_of_iterations(loop) for at in places for loop in at.loops}
        if SizeOrigin.BATCH in origins:
            return True
        if SizeOrigin.UNKNOWN in origins and self._sizes.is_count_read:
            return True
        if origins - {SizeOrigin.FIXED}:
            raise undecidable(line, "is in a loop with as many iterations as the rank has samples")
        self._runs[line] += 1
        if not origins and self._runs[line] > 1 and self._samples_taken > 1:
            raise undecidable(line, "is repeated while the model takes its samples one by one")
        return False

    def _place(self, frame: FrameType) -> SourcePlace:
        return SourcePlace(frame, self._dim_of, self._sizes.samples.counts.__contains__)

    def _dim_of(self, tensor: Tensor) -> int | None:
        if self._is_independent(tensor):
            return -1
        if id(tensor) in self._sized and self._tape.sources_of([tensor]):
            return None
        samples = self._sizes.samples
        if len(samples.counts) > 1 and not tensor.is_nested:
            dims = [dim for dim, size in enumerate(tensor.shape) if size in samples.counts]
            return dims[0] if len(dims) == 1 else None
        return samples.dim_of(tensor)

    def _before_use(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        """Decide the open draws that the call uses in a way that cannot be replayed."""
        tape, operands = self._tape, operands_of(func, args, kwargs)
        due, shown = tape.spoilt_by(func, args, kwargs), dict[Draw, bool]()
        for drawn in operands:
            if not (draws := tape.sources_of([drawn])):
                continue
            others = [x for x in operands if x.ndim and not tape.sources_of([x])]
            is_mixed = getattr(func, "__name__", "") in _MIXING or is_draw(func, args, kwargs)
            if is_mixed or not all(map(self._is_free, others)):
                due |= draws
            for each in draws:
                verdict = self._is_shared_by_use(each, func, args, kwargs, drawn, others)
                if verdict is not None:
                    shown[each] = verdict
        self._decide(due.union(shown), shown)

    def _is_shared_by_use(
        self,
        draw: Any,
        func: Any,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        drawn: Tensor,
        others: Sequence[Tensor],
    ) -> bool | None:
        sizes, shape = self._sizes, draw.shape
        if func in NUMBER_READS and (shape[:1] and shape.numel() == shape[0]):
            frames = [*source.script_frames()]
            origins = (
                at.origin_of_iterations(x) for at in map(self._place, frames) for x in at.loops
            )
            if SizeOrigin.BATCH in origins:
                return False if shape[0] in sizes.samples.counts and shape[0] > 1 else None
            return sizes.can_be_fixed(shape) or None
        if func in ARRAY_READS and not draw.is_shared and sizes.counts_layers(shape):
            raise undecidable(draw.line, "has as many values as there are samples, and layers")
        for other in others:
            if self._is_independent(other):
                is_noise = is_elementwise(func) and other.requires_grad and other.shape == shape
                if is_noise and (shape[0] != 1 or 1 not in sizes.samples.counts):
                    return True
            elif (dim := sizes.samples.dim_of(other)) is not None:
                spans = spans_samples(func, args, kwargs, drawn, other, dim)
                # A single number may have been expanded to the batch's size.
                if spans and shape.numel() >= other.shape[dim] > 1 and not self._is_expanded(drawn):
                    return False
                if spans is False and sizes.can_be_fixed(shape, other):
                    return True
        return None

    def _is_expanded(self, drawn: Tensor) -> bool:
        """Return whether it has more values than were drawn, so that samples may share them."""
        return drawn.numel() > sum(each.shape.numel() for each in self._tape.sources_of([drawn]))

    def _decide(self, due: Collection[Draw], shown: Mapping[Draw, bool] | None = None) -> None:
        """Close these draws. All ranks must make the shared ones in the script's order."""
        draws: list[Any] = self._tape.open
        verdicts = {x: (shown or {}).get(x, x.is_shared) for x in draws}
        last = max((at for at, x in enumerate(draws) if x in due and verdicts[x]), default=-1)
        closed = [x for at, x in enumerate(draws) if x in due or (at < last and verdicts[x])]
        for draw in closed:
            if verdicts[draw]:
                self._shared(draw, lambda draw=draw: self._tape.redo([draw]))
                self._stream.take_back(*draw.span)
            else:
                for each in self._tape.computed_from(draw):
                    self._noted(each, is_shared=False)
        if closed:
            self._tape.close(closed)

    def _shared(self, draw: _ModelDraw, make: Any) -> Any:
        before = self._stream.shared_draws
        with self._stream.suspended(draw.line, draw.shape.numel()):
            result = make()
        if self._stream.shared_draws > before:  # Dropout with p=0 draws nothing.
            if draw.checkpointed:
                raise streams.shared_in_checkpoint(draw.checkpointed)
            if self._facts.has_drawn_unwatched and not self._facts.shared:
                raise undecidable(draw.line, "is shared, but began when the model was not watched")
            self._facts.shared.add((draw.line, draw.shape))
        return result

    def _noted(self, result: Any, is_shared: bool) -> Any:
        # `swap_tensors` refuses a parameter that is weakly referenced.
        if isinstance(result, Tensor) and not isinstance(result, nn.Parameter):
            self._sized.pop(id(result), None)
            if is_shared:
                self._facts.independent[id(result)] = result
            else:
                self._facts.independent.pop(id(result), None)
        return result

    def _note_taken(self, tensor: Tensor, index: object = None, *_: object) -> None:
        if type(index) in (int, type(None)) and tensor.ndim > 1 and self._dim_of(tensor) == 0:
            self._samples_taken += 1 if index is not None else len(tensor)

    def _note_read(self, func: Any, tensor: Tensor, result: torch.Size | int) -> None:
        if not tensor.ndim:
            if type(result) is int and func in NUMBER_READS:
                self._sizes.note_read([result])
        elif self._is_independent(tensor):
            if isinstance(result, torch.Size):
                self._shapes[id(result)] = result
        elif is_size_read(func, result) and not (tensor.is_nested or self._is_compiled):
            self._sizes.note_read(tensor.shape)

    def _note_result(
        self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Tensor
    ) -> None:
        first = args[0] if args and func not in LIKE_FACTORIES else None
        if isinstance(first, Tensor) and first.ndim and not self._is_free(first):
            return  # Nearly all calls end here.
        operands = [each for each in operands_of(func, args, kwargs) if each.ndim]
        if result.is_nested or not all(map(self._is_free, operands)):
            if result is first:
                self._noted(result, is_shared=False)
            return
        values = [*args[func in LIKE_FACTORIES :], *kwargs.values()]
        is_sized_by_operands = bool(operands) and not any(map(_may_hold_size, values))
        if all(map(self._is_independent, operands)) and (
            is_sized_by_operands or self._has_independent_size(result.shape, values)
        ):
            self._noted(result, is_shared=True)
        elif not isinstance(result, nn.Parameter):
            self._sized[id(result)] = result

    def _has_independent_size(self, shape: torch.Size, arguments: Sequence[Any]) -> bool:
        given = (x.shape if isinstance(x, Tensor) else self._shapes.get(id(x)) for x in arguments)
        return shape in given or self._sizes.are_independent(shape)

    def _is_independent(self, tensor: Tensor) -> bool:
        return (
            id(tensor) in self._facts.independent
            or isinstance(tensor, nn.Parameter)
            or hasattr(tensor, "_gathered_as")  # It is a parameter that ZeRO has gathered.
        )

    def _is_free(self, tensor: Tensor) -> bool:
        return self._is_independent(tensor) or id(tensor) in self._sized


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


def _may_hold_size(value: object) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_may_hold_size, value))
    if isinstance(value, Tensor):
        return not (value.ndim or value.is_floating_point())
    return isinstance(value, slice) or (type(value) is int and value >= 0)
