"""This module gives each rank its own numbers for what the training loop draws per sample.

A diffusion model's loop draws `torch.randint(steps, (len(x),))` before it calls the model. If `x`
is from the sharded loader, that is per sample. Any other `x` may be the rank's own or the global
batch, so the draw is made as one process would make it, and made again for the rank if it reaches
the model with one value for each sample.

Only a mode can see these draws. It is active in the first steps, and after them only in a loop that
draws, or from the moment that the sharded loader yields a batch until a wrapper is called.
"""

import collections
import itertools
import operator
import os
import threading
import weakref
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.overrides import TorchFunctionMode
from torch.utils.hooks import unserializable_hook

from oarlock.base._torch import uncompiled
from oarlock.comm import world
from oarlock.parallel import _torch
from oarlock.parallel.rng import source, streams
from oarlock.parallel.rng.functions import (
    FACTORIES,
    SAMPLERS,
    is_draw,
    is_size_read,
    operands_of,
    shape_of_draw,
    target_of,
    tensors_among,
    undecidable,
)
from oarlock.parallel.rng.samples import Samples, is_elementwise, spans_samples
from oarlock.parallel.rng.source import SizeOrigin, SourcePlace
from oarlock.parallel.rng.streams import DRAWS, NOW, RankStream
from oarlock.parallel.rng.tape import Draw, Tape
from oarlock.parallel.trees import leaves

#: The loop is watched until it has drawn nothing before this many calls of a model.
_QUIET_CALLS = 3
_BACKWARDS = {Tensor.backward, torch.autograd.backward}
#: A script makes its batches with these.
_BATCHING = {torch.stack, Tensor.__getitem__, Tensor.to, Tensor.cuda}
_JOINS = {torch.stack, torch.cat, torch.concat}
_EXPANSIONS = {Tensor.expand, Tensor.repeat, Tensor.tile, torch.tile, torch.broadcast_to}


@dataclass(eq=False)
class _LoopDraw(Draw):
    #: These are the states of the generators before the draw, and their digest after it.
    before: streams.States = field(default_factory=list)
    after: int = 0
    #: These are the loops around it that go through the rows of a tensor, with their lengths.
    loops: Sequence[tuple[source.Loop, int]] = ()
    #: The script has taken rows of it and not joined them again, so its length counts no samples.
    is_sliced: bool = False


class LoopDraws(TorchFunctionMode):
    """This mode sees the calls that a script makes outside its wrapped models."""

    def __init__(self) -> None:
        super().__init__()
        #: This is the sharded loader's count of the samples that it has last yielded.
        self.loaded: int | None = None
        self._positions = weakref.WeakKeyDictionary[object, int]()
        self._thread: threading.Thread | None = None
        self._tape = Tape()
        self._quiet_calls, self._state = 0, 0
        self._is_on = self._was_on_before_step = self._has_missed = self._has_redone = False
        #: By id, these tensors were computed from weights alone, or drawn from no data at all.
        self._weights = weakref.WeakValueDictionary[int, Tensor]()
        self._made_up = weakref.WeakValueDictionary[int, Tensor]()
        #: These lengths were read from the sharded loader's tensors, and seen on any other data.
        self._loaded_lengths, self._data_lengths = set[int](), set[int]()
        #: These are the samples of a forward pass whose backward is yet to come.
        self._in_flight = Samples(())

    @property
    def position(self) -> int | None:
        """This is the rank's place in the group of the newest wrapper, if there is one."""
        return next(reversed([*self._positions.values()]), None)

    def add_model(self, model: object, position: int) -> None:
        if self._thread is None:
            register_optimizer_step_pre_hook(unserializable_hook(lambda *_: self._at_step(True)))
            register_optimizer_step_post_hook(unserializable_hook(lambda *_: self._at_step(False)))
        self._forget()
        self._has_missed = self._has_redone = False
        self.loaded, self._in_flight = None, Samples(())
        self._positions[model], self._thread = position, threading.current_thread()
        weakref.finalize(model, self._stop_if_unused)
        world.default_group()._on_destroy.add(self._end_with_job)
        self._quiet_calls, self._state = 0, streams.digest()
        self._start()

    def count_of(self, inputs: Sequence[Any]) -> int | None:
        """Return the sharded loader's count of samples, if these inputs are from it."""
        return self.loaded if any(map(_is_loaded, _tensors_in(inputs))) else None

    def after_batch(self, count: int | None) -> None:
        if self._is_in_its_thread():
            self.loaded, self._in_flight = count, Samples(())
            self._loaded_lengths.clear()
            if count is not None or self._quiet_calls < _QUIET_CALLS:
                self._start()

    def before_model(self, inputs: Sequence[Any], sample_dims: int) -> None:
        if not self._is_in_its_thread():
            return
        self.stop()
        if self._tape.open:
            self._decide_by_inputs(_tensors_in(inputs), sample_dims)
        was_watched = self._quiet_calls < _QUIET_CALLS
        if streams.digest() != self._state:
            self._has_missed, self._quiet_calls = not was_watched, 0
        elif was_watched:
            self._has_missed, self._quiet_calls = False, self._quiet_calls + 1
            if self._quiet_calls == _QUIET_CALLS and source.loop_names_a_draw():
                self._quiet_calls = 0
        if was_watched or self._loaded_lengths:
            self._forget()

    def after_model(self, inputs: Sequence[Any], sample_dims: int) -> None:
        if not self._is_in_its_thread():
            return
        self._state = streams.digest()
        if self._quiet_calls < _QUIET_CALLS:
            shapes = [each.shape for each in _tensors_in(inputs) if self._is_data(each)]
            if shapes and torch.is_grad_enabled():
                self._in_flight = Samples.of(shapes, sample_dims, self.count_of(inputs))
            self._start()

    def stop(self) -> None:
        if self._is_on and threading.current_thread() is self._thread:
            self._is_on = False
            _torch.remove_modes(lambda each: each is self)

    def _start(self) -> None:
        self.stop()
        self._is_on = True
        _torch.push_unscoped_mode(self)

    def _stop_if_unused(self) -> None:
        if not [*self._positions]:
            self.stop()

    def _end_with_job(self) -> None:
        self._positions.clear()
        self._forget()
        self.stop()

    def _is_in_its_thread(self) -> bool:
        return threading.current_thread() is self._thread and bool(self._positions)

    def _at_step(self, is_beginning: bool) -> None:
        """An optimizer makes many calls, and draws only for weights."""
        if not torch.compiler.is_compiling():
            if is_beginning and self._is_on and self._is_in_its_thread():
                self._was_on_before_step, self._in_flight = True, Samples(())
                self._loaded_lengths.clear()
                self.stop()
            elif not is_beginning and self._was_on_before_step and self._is_in_its_thread():
                self._was_on_before_step = False
                self._start()

    def _forget(self) -> None:
        self._tape.close(self._tape.open)
        self._loaded_lengths.clear()
        self._data_lengths.clear()

    @_torch.never_compiled_alone
    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            if self._tape.open or (func in SAMPLERS and is_draw(func, args, kwargs)):
                return uncompiled(self._call)(func, args, kwargs)
            return func(*args, **kwargs)
        _torch.show_compiled_draws_to_modes()
        is_watched = self._positions and not _torch.is_intercepted()
        return self._call(func, args, kwargs) if is_watched else func(*args, **kwargs)

    def _call(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if func in _BACKWARDS:
            self._in_flight = Samples(())
            return func(*args, **kwargs)
        with _torch.ignoring_overrides():
            operands = operands_of(func, args, kwargs)
            if self._tape.open:
                self._before_use(func, args, kwargs, operands)
            data = [each for each in operands if self._is_data(each)]
            is_of_weights = not data and any(map(self._is_weight, operands))
        draws, is_own = is_draw(func, args, kwargs), bool(NOW.told)
        if draws and NOW.told is None and _torch.is_drawing_for_each_row():
            _refuse_under_vmap()
        if draws and NOW.told is None and not is_of_weights:
            result, is_own = self._draw(func, args, kwargs, data)
        else:
            result = self._tape.run(func, args, kwargs)
        with _torch.ignoring_overrides():
            if data and is_size_read(func, result):
                self._note_length(data[0])
            target = None if draws else target_of(func, args, kwargs)
            for each in tensors_among([result if target is None else target]):
                if is_of_weights and not self._is_for_each_sample(func, operands[0], each):
                    if not self._is_weight(each):
                        self._weights[id(each)] = each
                elif not (data or (draws and is_own)) and self._stays_made_up(func, operands, each):
                    self._made_up[id(each)] = each
                else:
                    self._follow_rows(func, operands, each, target is not None)
                    self._made_up.pop(id(each), None)
                    if func in _BATCHING and self._is_data(each):
                        self._note_length(each, is_read=False)
        return result

    def _is_for_each_sample(self, func: Any, weight: Tensor, result: Tensor) -> bool:
        """Return whether the call has repeated a weight as often as the batch has samples."""
        is_repeated = func in _EXPANSIONS and result.ndim > 0 and result.shape != weight.shape
        is_along_rows = result.ndim > weight.ndim or weight.shape[:1] == (1,)
        return is_repeated and is_along_rows and result.shape[0] in self._data_lengths

    def _stays_made_up(self, func: Any, operands: Sequence[Tensor], result: Tensor) -> bool:
        """Some rows of a tensor that was drawn are data, since each rank may take other rows."""
        if self._is_weight(result) or func is Tensor.set_:
            return False
        if not operands:
            return func in SAMPLERS or func is torch.empty
        return operands[0].shape[:1] == result.shape[:1] or is_elementwise(func)

    def _follow_rows(
        self, func: Any, operands: Sequence[Tensor], result: Tensor, is_write: bool
    ) -> None:
        """Note whether a call takes some rows of open draws, or puts all their rows together."""
        draws: set[Any] = self._tape.sources_of(operands)
        whole = _torch.base_of(result)
        if func in _JOINS or (is_write and id(whole) not in self._made_up):
            for each in draws:
                each.is_sliced &= each.shape[:1] != whole.shape[:1]
        elif draws and id(operands[0]) in self._made_up and result.numel() < operands[0].numel():
            for each in draws & self._tape.sources_of(operands[:1]):
                each.is_sliced = True

    def _is_weight(self, tensor: Tensor) -> bool:
        # A distributed tensor has a generator of its own, and a fake one has no values.
        is_other = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
        return is_other or isinstance(tensor, nn.Parameter) or id(tensor) in self._weights

    def _is_data(self, tensor: Tensor) -> bool:
        is_free = id(tensor) in self._made_up or self._is_weight(tensor)
        return not (is_free or tensor.is_nested or not tensor.ndim)

    def _note_length(self, data: Tensor, is_read: bool = True) -> None:
        if data.ndim:
            self._data_lengths.add(data.shape[0])
        if is_read and _is_loaded(data):
            self._loaded_lengths.update(itertools.accumulate(data.shape, operator.mul))
            self._loaded_lengths.update(x for x in data.shape if x == self.loaded)

    def _dim_of(self, tensor: Tensor) -> int | None:
        if not self._is_data(tensor):
            return -1 if self._is_weight(tensor) else None
        return int(_is_loaded(tensor) and tensor.shape[1:2] == (self.loaded,) != tensor.shape[:1])

    def _draw(
        self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], data: Sequence[Tensor]
    ) -> tuple[Any, bool]:
        """Make a draw, and return it and whether it is the rank's own."""
        frames, shape = [*source.script_frames()], shape_of_draw(func, args, kwargs)
        # Loaders and their tensors see to their own.
        if shape is None or _is_loading(frames) or any(map(_is_loaded, data)):
            return self._tape.run(func, args, kwargs), False
        line, places = source.line_of(frames), [self._place(each) for each in frames]
        loops = [(x, n) for at in places for x in at.loops if (n := at.rows_of(x))]
        if self._is_for_loaded(func, shape, places):
            position = world.get_rank()
        elif any(each.shape[0] in self._in_flight.counts for each in data):
            position = self._position_for(line)
        else:
            for each in data:
                self._note_length(each)
            draw = _LoopDraw(line, shape, before=streams.states(), loops=loops)
            draw.can_be_redone = not streams.is_in_checkpoint(of_model=False) and not (
                torch.is_grad_enabled() and any(each.requires_grad for each in data)
            )
            # One order serves as well as another for samples that are in no order.
            result = self._tape.run(func, args, kwargs, None if func is torch.randperm else draw)
            draw.after = streams.digest()
            return result, False
        if streams.is_in_checkpoint(of_model=False):
            raise undecidable(line, "is in an activation checkpoint outside the wrapped model")
        with RankStream(position):
            return self._tape.run(func, args, kwargs), True

    def _place(self, frame: Any) -> SourcePlace:
        return SourcePlace(frame, self._dim_of, self._loaded_lengths.__contains__)

    def _is_for_loaded(self, func: Any, shape: torch.Size, places: Sequence[SourcePlace]) -> bool:
        """Return whether the size or a loop is that of a batch from the sharded loader."""
        if not self._loaded_lengths.isdisjoint(shape):
            is_factory = func in FACTORIES and places
            if not is_factory or places[0].origin_of_size(func.__name__) >= SizeOrigin.UNKNOWN:
                return True
        rows = (at.rows_of(each) for at in places for each in at.loops)
        return bool(self.loaded) and self.loaded in rows

    def _before_use(
        self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], operands: Sequence[Tensor]
    ) -> None:
        tape, target = self._tape, target_of(func, args, kwargs)
        if target is not None and self._is_weight(target):
            tape.close(tape.sources_of(operands))
        for drawn, data in itertools.permutations(operands[:4], 2):
            draws = tape.sources_of([drawn]) - tape.sources_of([data])
            if not (draws and self._is_data(data)):
                continue
            length, spans = data.shape[0], spans_samples(func, args, kwargs, drawn, data, 0)
            opened: list[Any] = [x for x in tape.open if x in draws]
            alike = [x for x in opened if not x.is_sliced and x.shape[:1] == (length,)]
            if spans is False:
                tape.close(alike)
            elif alike and (spans or is_elementwise(func)):
                self._data_lengths.add(length)
                if length in self._in_flight.counts and (spans or alike[0].shape[1:]):
                    self._redo(alike)
        for each in tape.spoilt_by(func, args, kwargs):
            each.can_be_redone = False

    def _decide_by_inputs(self, inputs: Sequence[Tensor], sample_dims: int) -> None:
        tape = self._tape
        shapes = [each.shape for each in inputs]
        counts = Samples.of(shapes, sample_dims, self.count_of(inputs)).counts
        # A batch that is drawn from nothing is the same on all ranks, as it is in one process.
        known = self._data_lengths.union(self._in_flight.counts)
        draws: list[Any] = tape.open
        runs = collections.Counter(x for each in draws for x in each.loops if x[1] in counts)
        own = {each for each in draws if any(runs[x] >= x[1] > 1 for x in each.loops)}
        for tensor in inputs:
            lengths = known.intersection(counts, tensor.shape[:sample_dims])
            for each in filter(tape.sources_of([tensor]).__contains__, draws):
                if not each.is_sliced and lengths.intersection(each.shape[:sample_dims]):
                    own.add(each)
        if own:
            self._redo(own)

    def _redo(self, own: Collection[Draw]) -> None:
        draws: list[Any] = [each for each in self._tape.open if each in own]
        position = self._position_for(draws[0].line)
        states = [*(streams.digest(each.before) for each in draws[1:]), streams.digest()]
        if [each.after for each in draws] == states:
            streams.restore(draws[0].before)
        else:  # A shared draw came later, which is alike only if these were of equal sizes.
            DRAWS.note_shared(draws[0].line, sum(each.shape.numel() for each in draws))
            DRAWS.note_shared("", 0)
        with RankStream(position):
            self._tape.redo(draws)
        for tensor in (x for each in draws for x in self._tape.computed_from(each)):
            self._made_up.pop(id(tensor), None)
        self._tape.close(draws)

    def _position_for(self, line: str) -> int:
        if self._has_missed and not self._has_redone:
            raise undecidable(line, "is for each sample, but began when the loop was not watched")
        self._has_redone = True
        return self.position or 0


def _refuse_under_vmap() -> None:
    """A mode sees one row of what `vmap` maps over, and so cannot tell whether it is a sample."""
    frames = [*source.script_frames()]
    if world.get_world_size() > 1 and not _is_loading(frames):
        raise undecidable(source.line_of(frames), "is under vmap, whose rows may be samples")


def _is_loading(frames: Sequence[Any]) -> bool:
    return any("torch.utils.data" in each.f_globals.get("__name__", "") for each in frames)


def _is_loaded(tensor: Tensor) -> bool:
    return hasattr(tensor, "_origin")


def _tensors_in(inputs: Sequence[Any]) -> list[Tensor]:
    return [x for x in leaves(inputs) if isinstance(x, Tensor) and x.ndim and not x.is_nested]


LOOP = LoopDraws()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _torch.remove_modes(lambda each: each is LOOP))
